"""Tensor parallelism: every rank runs the one graph on its shard of each layer."""
