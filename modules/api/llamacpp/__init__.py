"""llama.cpp's own protocol."""
