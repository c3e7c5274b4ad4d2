"""Where a model lies: a folder, a FasterTransformer export, or the Hub."""
