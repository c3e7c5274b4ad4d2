"""Embedders and rerankers: runners that give hidden states, and what turns those into vectors and scores."""
