"""Loads a model onto devices, and gives the engine a Runner for it."""
