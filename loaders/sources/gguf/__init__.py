"""Reads and checks GGUF files. It imports no torch; `gguf_source` beside it reads their weights."""
