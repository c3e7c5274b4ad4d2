"""The tokenizer that a GGUF's metadata describes, and the sampling defaults beside it."""

from halfbyte.loaders.tokenizer.gguf.load import gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.sampling import gguf_sampling_defaults
from halfbyte.loaders.tokenizer.gguf.save import save_gguf_tokenizer

__all__ = ["gguf_sampling_defaults", "gguf_tokenizer", "save_gguf_tokenizer"]
