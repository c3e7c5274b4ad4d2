"""LoRA adapters: their files, and the linears of a base model that their tensors belong to."""
