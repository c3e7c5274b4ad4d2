"""Compares quantizations by their KL divergence. The two .jsonl files are model-written conversations."""
