"""Writes a GGUF's tokenizer as the files of a Hugging Face folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import processors

from halfbyte.loaders.tokenizer.gguf.load import gguf_tokenizer


def save_gguf_tokenizer(
    metadata: Mapping[str, Any], path: Path, folder: Path, rows: int | None = None
) -> None:
    """Writes tokenizer.json, tokenizer_config.json and generation_config.json into a new model folder."""
    tokenizer = gguf_tokenizer(metadata, path, rows)
    backend, named = tokenizer.backend, tokenizer.named_tokens
    if tokenizer.adds_bos:
        bos = {"id": "BOS", "ids": [tokenizer.bos_id], "tokens": [named["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing(
            single="BOS $A", pair="BOS $A BOS:1 $B:1", special_tokens=[bos]
        )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **named,
        "add_bos_token": tokenizer.adds_bos,
        "clean_up_tokenization_spaces": False,
        "chat_template": tokenizer.chat_template,
    }
    generation = {"bos_token_id": tokenizer.bos_id, "eos_token_id": sorted(tokenizer.eos_ids) or None}
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    for name, values in (("tokenizer_config.json", settings), ("generation_config.json", generation)):
        (folder / name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
