"""A GGUF's metadata as a `Tokenizer`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte.loaders.tokenizer.gguf.backend import bpe_backend, sentencepiece_backend
from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.loaders.tokenizer.gguf.rules import RULES
from halfbyte.loaders.tokenizer.gguf.tokens import read_tokens
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path, rows: int | None = None) -> Tokenizer:
    """The tokenizer in the metadata of the file at `path`, without tokens past the embedding's `rows`."""
    fields = Fields(metadata, path)
    kind = fields.text("model")
    if kind not in ("llama", "gpt2", "gemma4"):
        raise fields.unsupported("kind of tokenizer", "model")
    tokens = read_tokens(fields, rows, sentencepiece=kind == "llama")
    if kind == "llama":
        backend, adds_bos = sentencepiece_backend(fields, tokens), True
    else:
        rule = RULES.get("gemma4" if kind == "gemma4" else fields.text("pre") or "default")
        if rule is None:
            raise fields.unsupported("splitting rule", "pre")
        backend, adds_bos = bpe_backend(fields, tokens, rule), rule.adds_bos
    return Tokenizer(
        backend,
        named_tokens={name: tokens.texts[token_id] for name, token_id in tokens.named.items()},
        adds_bos=fields.flag("add_bos_token", adds_bos),
        eos_ids=tokens.stops,
        chat_template=fields.under("tokenizer.").text("chat_template") or None,
    )
