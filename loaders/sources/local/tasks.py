"""Tells what a model is for, from its small files or the start of its GGUF. It imports no torch."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import read_header, read_leading_keys
from halfbyte.loaders.sources.gguf.metadata import Metadata
from halfbyte.loaders.sources.local.walk import read_object, read_start
from halfbyte.loaders.sources.side_files import MODULES_FILE, module_list
from halfbyte.loaders.task import Task

ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")  # by model_type; in a GGUF all are bert
# Encoders that have no family here, by model_type or a GGUF's architecture.
OTHER_ENCODERS = re.compile(
    r"(al|distil|euro|mobile|modern|neo|nomic|squeeze|jina)[-_]?bert.*|mpnet|deberta(-v2)?|electra|new|gte"
    r"|xlm-roberta-xl|t5encoder|gemma-embedding|llama-embed|jina_embeddings.*"
)
CLASSIFIER = "ForSequenceClassification"
POOLING_NONE, POOLING_RANK = 0, 4  # of a GGUF's pooling_type
# Qwen's first uploads differ from its chat models in nothing but their names and their values.
QWEN_NAMES: Mapping[str, Task] = {"qwen3[-_]reranker": "rerank", "qwen3[-_]embedding": "embed"}


class Purpose(NamedTuple):
    task: Task = "generate"
    problem: str | None = None  # set for an embedder or a reranker of a kind that does not run
    is_stated: bool = True  # False for a bare encoder, which may be meant for training


def purpose_of(path: Path) -> Purpose:
    """Of a model's folder or GGUF. What cannot be read counts as a model that generates."""
    if path.is_dir():
        return folder_purpose(path, read_object(path / "config.json"))
    with suppress(LoadError):
        metadata = read_leading_keys(path)
        is_open = metadata.text("general.architecture") == "bert" and "bert.pooling_type" not in metadata
        return gguf_purpose(path, metadata, read_header(path).tensors if is_open else ())
    return Purpose()


def is_encoder(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ENCODERS and not config.get("is_decoder")


def folder_purpose(folder: Path, config: Mapping[str, Any]) -> Purpose:
    model_type, classes = str(config.get("model_type")), config.get("architectures")
    problem = _refusal(folder, model_type) if OTHER_ENCODERS.fullmatch(model_type) else None
    kinds = [kind for kind, _ in module_list(read_start(folder / MODULES_FILE))]
    if "Pooling" in kinds:
        return Purpose("embed", problem)
    if "LogitScore" in kinds:
        return Purpose("rerank", problem)
    if isinstance(classes, list) and classes and str(classes[0]).endswith(CLASSIFIER):
        labels = config.get("id2label")
        count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
        if is_encoder(config) or problem or model_type == "qwen3":
            return Purpose("rerank", problem, is_stated=count == 1)
    if is_encoder(config) or problem:
        return Purpose("embed", problem, is_stated=False)
    if model_type == "qwen3":
        own_name = folder.parts[-3] if folder.parent.name == "snapshots" else folder.name
        for pattern, task in QWEN_NAMES.items():
            if re.search(pattern, f"{own_name} {config.get('_name_or_path')}", re.IGNORECASE):
                return Purpose(task)
    return Purpose()


def gguf_purpose(path: Path, metadata: Metadata, tensors: Collection[str]) -> Purpose:
    name = metadata.text("general.architecture") or ""
    problem = _refusal(path, name) if OTHER_ENCODERS.fullmatch(name) else None
    pooling = metadata.integer(f"{name}.pooling_type") or POOLING_NONE
    if pooling == POOLING_RANK or not {"cls.weight", "cls.output.weight"}.isdisjoint(tensors):
        return Purpose("rerank", problem)
    return Purpose("embed", problem) if pooling or problem or name == "bert" else Purpose()


def _refusal(path: Path, family: str) -> str:
    return (
        f"{path} is an encoder of the family {shown(family)}, which halfbyte does not run; "
        "it embeds and reranks with BERT, RoBERTa, XLM-R and Qwen3 models"
    )
