"""Rounds one matrix."""
