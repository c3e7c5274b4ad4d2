"""Runs architectures with no family. These files import transformers, which takes seconds."""
