"""Writes a model as a GGUF."""
