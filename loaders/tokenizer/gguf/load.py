"""A GGUF's metadata as a `Tokenizer`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte.loaders.tokenizer.gguf.backend import bpe_backend, sentencepiece_backend
from halfbyte.loaders.tokenizer.gguf.dialect import splitting_rule, tokenizer_kind
from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.loaders.tokenizer.gguf.templates import built_in_format, own_templates, starting_with_bos
from halfbyte.loaders.tokenizer.gguf.tokens import read_tokens
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path, rows: int | None = None) -> Tokenizer:
    """The tokenizer in the metadata of the file at `path`, without tokens past the embedding's `rows`."""
    fields = Fields(metadata, path)
    kind = tokenizer_kind(fields)
    tokens = read_tokens(fields, rows, sentencepiece=kind == "llama")
    rule = None if kind == "llama" else splitting_rule(fields, kind, tokens.ids)
    templates = own_templates(fields)
    if "default" not in templates and (chat_format := built_in_format(fields, tokens.ids)):
        templates["default"] = chat_format.template
        tokens = tokens.with_controls(chat_format.markers, stop=chat_format.markers[-1])

    named = {name: tokens.texts[token_id] for name, token_id in tokens.named.items()}
    # Early Gemma 4 files say false, and the model is lost without its BOS.
    adds_bos = fields.flag("add_bos_token", rule is None or rule.adds_bos) or kind == "gemma4"
    if adds_bos and "bos_token" in named:
        templates = {name: starting_with_bos(text, named["bos_token"]) for name, text in templates.items()}
    if fields.flag("add_eos_token", False):
        logger.info("%s asks for an EOS after each text; prompts get none, so that they go on", path.name)
    return Tokenizer(
        sentencepiece_backend(fields, tokens) if rule is None else bpe_backend(fields, tokens, rule),
        named_tokens=named,
        adds_bos=adds_bos,
        eos_ids=tokens.stops,
        chat_template=templates.pop("default", None),
        named_templates=templates,
        twins=tokens.twins,
    )
