"""Where a model lies: a folder, a GGUF, a FasterTransformer export, or the Hub."""
