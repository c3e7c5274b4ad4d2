"""The towers that turn a picture into rows for the decoder. One file for each family."""
