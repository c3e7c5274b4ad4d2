"""The small files that a download or a copy brings beside the weights and the tokenizer's own."""

import json
import re
from collections.abc import Collection

MODULES_FILE = "modules.json"
# Those of sentence-transformers, and the vocabularies of encoders that have no tokenizer.json.
ROOT_FILES = (
    MODULES_FILE,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "vocab.txt",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TEMPLATES = re.compile(r"additional_chat_templates/\w[\w .-]*\.jinja")
MODULE_FOLDER = re.compile(r"\w[\w .-]*")  # so that no path leads out of the model's folder
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # the first is preferred


def module_list(document: bytes) -> list[tuple[str, str]]:
    """The class and the subfolder of each entry of sentence-transformers' modules.json; none if damaged."""
    try:
        return [(entry["type"].rpartition(".")[2], str(entry["path"])) for entry in json.loads(document)]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        return []


def side_files(names: Collection[str], module_folders: Collection[str]) -> list[str]:
    """Which of these paths they are. `module_folders` are those that modules.json lists."""
    found = [name for name in names if name in ROOT_FILES or TEMPLATES.fullmatch(name)]
    for folder in filter(MODULE_FOLDER.fullmatch, module_folders):
        weights = [path for name in MODULE_WEIGHTS if (path := f"{folder}/{name}") in names]
        found += [path for path in (f"{folder}/config.json", *weights[:1]) if path in names]
    return found
