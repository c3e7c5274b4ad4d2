"""Rounding a float model while it loads: how it is chosen, and the readers that do it."""
