"""Where a model's tower for pictures lies: in its folder, in an mmproj file, or inside Ollama's GGUF."""
