"""Turns model files into a spec, its weights and a tokenizer."""
