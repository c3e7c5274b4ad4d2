"""The Hugging Face Hub: the names of its models, and their download."""
