"""The tokenizer that a GGUF's metadata describes."""

from halfbyte.loaders.tokenizer.gguf.load import gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.save import save_gguf_tokenizer

__all__ = ["gguf_tokenizer", "save_gguf_tokenizer"]
