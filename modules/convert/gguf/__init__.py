"""Writes a model as one GGUF file that llama.cpp runs."""
