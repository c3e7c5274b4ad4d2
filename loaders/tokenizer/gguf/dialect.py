"""A GGUF's kind of tokenizer and its splitting rule, which Ollama's and early files misstate."""

import logging
from collections.abc import Container

from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.loaders.tokenizer.gguf.rules import RULES, Rule

logger = logging.getLogger(__name__)

UNSTATED = ("", "default")
OLLAMA_GPT_OSS = "gptoss"  # whose files name GPT-2's rule
# The rule of a file that names none: by a token that only one vocabulary has, or else by its architecture.
RULE_BY_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<|header_start|>": "llama4",
    "<|constrain|>": "gpt-4o",
    "[INST]": "tekken",
}
RULE_BY_ARCHITECTURE = {
    **dict.fromkeys(("gpt2", "gptj", "gptneox", "mpt", "olmo", "phi2"), "gpt-2"),
    **dict.fromkeys(("qwen", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3next"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("starcoder", "starcoder2"), "starcoder"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
    **dict.fromkeys(("glm4", "glm4moe"), "glm4"),
    "bloom": "bloom",
    "command-r": "command-r",
    "falcon": "falcon",
    "mistral3": "tekken",
    "smollm3": "smaug-bpe",
}


def tokenizer_kind(fields: Fields) -> str:
    """`llama` for SentencePiece, `gpt2` for BPE by a named rule, or `gemma4`."""
    fields.require("model")
    kind = fields.text("model")
    if kind not in ("llama", "gpt2", "gemma4"):
        raise fields.unsupported("kind of tokenizer", "model")
    is_gemma4 = "gemma4" in (fields.text("pre"), fields.under("general.").text("architecture"))
    return "gemma4" if kind == "llama" and is_gemma4 and "merges" in fields else kind


def starts_with_space(fields: Fields) -> bool:
    """Whether SentencePiece puts a space before a text. Gemma's does not, and Ollama's files never say."""
    is_gemma = fields.under("general.").text("architecture").startswith("gemma")
    return fields.flag("add_space_prefix", not is_gemma)


def splitting_rule(fields: Fields, kind: str, tokens: Container[str]) -> Rule:
    return RULES[kind if kind == "gemma4" else rule_name(fields, tokens)]


def rule_name(fields: Fields, tokens: Container[str]) -> str:
    """The `pre` that a file of byte-level BPE states, or should state."""
    name = fields.text("pre")
    if name in UNSTATED or fields.under("general.").text("architecture") == OLLAMA_GPT_OSS:
        return _likely_rule(fields, tokens)
    if name not in RULES:
        raise fields.unsupported("splitting rule", "pre")
    return name


def _likely_rule(fields: Fields, tokens: Container[str]) -> str:
    name = next((rule for token, rule in RULE_BY_TOKEN.items() if token in tokens), None)
    if name := name or RULE_BY_ARCHITECTURE.get(fields.under("general.").text("architecture")):
        logger.info("%s names no splitting rule; using %s, as such models do", fields.path.name, name)
        return name
    logger.warning(
        "%s names no splitting rule (tokenizer.ggml.pre), so text may be split otherwise than in training; "
        "get a newer file, or add --tokenizer with the original model's name",
        fields.path.name,
    )
    return "default"
