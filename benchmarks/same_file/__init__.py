"""Speed beside llama.cpp and ik_llama.cpp, on the same GGUFs."""
