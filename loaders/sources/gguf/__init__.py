"""GGUF files: the container, which needs no torch, and the source that reads a model from it."""
