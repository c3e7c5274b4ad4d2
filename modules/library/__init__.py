"""The user's documents: characters, presets, settings and each model's remembered options."""
