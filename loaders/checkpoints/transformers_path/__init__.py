"""Checkpoints of architectures with no family. These files import transformers, which takes seconds."""
