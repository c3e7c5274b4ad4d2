"""Guesses sequences' next tokens, so that one step can check several of each.

A guess is kept only if the sampler picks that very token, so the text is what it would be anyway.
"""
