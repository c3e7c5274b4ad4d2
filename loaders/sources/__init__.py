"""Where a model lies: a folder, a GGUF, a FasterTransformer export, the Hub, or another program's store."""
