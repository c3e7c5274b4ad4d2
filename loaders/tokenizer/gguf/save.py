"""Writes a GGUF's tokenizer as the files of a Hugging Face folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import processors

from halfbyte.loaders.tokenizer.gguf.load import gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.sampling import gguf_sampling_defaults
from halfbyte.loaders.tokenizer.tokenizer import NAMED_TOKENS, Tokenizer

TRANSFORMERS_SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def save_gguf_tokenizer(
    metadata: Mapping[str, Any], path: Path, folder: Path, rows: int | None = None
) -> None:
    """Writes tokenizer.json, tokenizer_config.json and generation_config.json into a new model folder."""
    tokenizer = gguf_tokenizer(metadata, path, rows)
    if tokenizer.adds_bos:
        bos = {"id": "BOS", "ids": [tokenizer.bos_id], "tokens": [tokenizer.named_tokens["bos_token"]]}
        tokenizer.backend.post_processor = processors.TemplateProcessing(
            single="BOS $A", pair="BOS $A BOS:1 $B:1", special_tokens=[bos]
        )
    generation = {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": sorted(tokenizer.eos_ids) or None,
        **_sampling(gguf_sampling_defaults(metadata, path)),
    }
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    for name, values in (("tokenizer_config", _settings(tokenizer)), ("generation_config", generation)):
        (folder / f"{name}.json").write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _settings(tokenizer: Tokenizer) -> dict[str, Any]:
    templates = {"default": tokenizer.chat_template, **tokenizer.named_templates}
    listed = [{"name": name, "template": template} for name, template in templates.items() if template]
    # Readers match a named token whole, so one that is ordinary text goes unnamed unless it is added.
    named = {
        name: text
        for name, text in tokenizer.named_tokens.items()
        if tokenizer.backend.token_to_id(text) in tokenizer.special_ids
        or (name == "bos_token" and tokenizer.adds_bos)
    }
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild the rules its way
        **dict.fromkeys(NAMED_TOKENS),  # null, or a reader assumes the usual ones
        **named,
        "add_bos_token": tokenizer.adds_bos,
        "clean_up_tokenization_spaces": False,
        "chat_template": listed if tokenizer.named_templates else tokenizer.chat_template,
    }


def _sampling(defaults: Mapping[str, float]) -> dict[str, float]:
    """transformers refuses sampling settings in a greedy config, and a temperature of 0 in any."""
    values = {name: defaults[name] for name in TRANSFORMERS_SAMPLERS if name in defaults}
    penalty = {name: value for name, value in values.items() if name == "repetition_penalty"}
    return penalty if values == penalty or values.get("temperature") == 0 else {"do_sample": True, **values}
