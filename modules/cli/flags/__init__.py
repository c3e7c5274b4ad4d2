"""The flags that commands share, and the server's, with the values that they become."""
