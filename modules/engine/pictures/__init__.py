"""Pictures in the engine: their tokens, their place in a prompt, and their encoding beside the steps."""
