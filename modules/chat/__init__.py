"""Conversations, the notebook and their database: what the page does, with no web library."""
