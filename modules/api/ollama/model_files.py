"""What a model's own files say of it, read with no worker. Clients ask this of every model that is listed."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.ggml_types import FILE_TYPES
from halfbyte.loaders.sources.gguf.header import read_header, read_leading_keys
from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.walk import read_object, read_start
from halfbyte.loaders.sources.weight_files import files_beside, files_inside
from halfbyte.loaders.tokenizer.infill import MARKS
from halfbyte.loaders.vision.kinds import promises_tower

POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
WIDTH_KEYS = ("hidden_size", "n_embd", "d_model")
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
ADDED_TOKEN_FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")  # they list them first


@dataclass(frozen=True, slots=True)
class Summary:
    """What is unknown is empty or 0."""

    format: str = ""
    family: str = ""
    parameter_size: str = ""  # such as "8B"
    precision: str = ""
    context_length: int = 0
    embedding_length: int = 0
    size_bytes: int = 0
    modified: float = 0.0


@dataclass(frozen=True, slots=True)
class Prompting:
    chat_template: str = ""
    can_infill: bool = False


def read_summary(model: LocalModel) -> Summary:
    """A model that cannot be read gives an empty one. Its load will say why."""
    with suppress(LoadError, OSError):
        return _folder_summary(model.path) if model.path.is_dir() else _gguf_summary(model)
    return Summary()


def read_prompting(model: LocalModel) -> Prompting:
    """This reads a GGUF's whole vocabulary, and so is slower."""
    with suppress(LoadError, OSError):
        if model.path.is_dir():
            return _folder_prompting(model.path)
        metadata = read_header(model.path).metadata
        tokens = metadata["tokenizer.ggml.tokens"] if metadata.array_length("tokenizer.ggml.tokens") else ()
        return Prompting(metadata.text("tokenizer.chat_template") or "", _has_infill_marks(set(tokens)))
    return Prompting()


def seems_to_see(model: LocalModel) -> bool:
    with suppress(LoadError, OSError):
        return promises_tower(model.path, model.manifest)
    return False


def _gguf_summary(model: LocalModel) -> Summary:
    metadata = read_leading_keys(model.path)
    family, file_type = metadata.text("general.architecture") or "", metadata.integer("general.file_type")
    stated = None if file_type is None else FILE_TYPES.get(file_type)
    return Summary(
        "gguf",
        family,
        metadata.text("general.size_label") or "",
        (model.gguf.tag if model.gguf else "") or stated or "",
        metadata.integer(f"{family}.context_length") or 0,
        metadata.integer(f"{family}.embedding_length") or 0,
        *_size_and_time(shard_paths(model.path)),
    )


def _folder_summary(folder: Path) -> Summary:
    config = read_object(folder / "config.json")
    sizes = config | _section(config, "text_config")
    bits = _count(
        _section(config, "quantization_config") | read_object(folder / "quantize_config.json"), "bits"
    )
    copies = files_inside(folder) or files_beside(folder)
    first = min(copies, key=lambda copy: copy.extension != ".safetensors", default=None)
    exported = [*folder.glob("*.bin"), *folder.glob("*-gpu/*.bin")]  # FasterTransformer's
    return Summary(
        "safetensors" if first and first.extension == ".safetensors" else "pytorch" if first else "",
        str(config.get("model_type", "")),
        "",
        f"{bits}-bit" if bits else FLOAT_TYPES.get(str(config.get("dtype") or config.get("torch_dtype")), ""),
        _count(read_object(folder / "sentence_bert_config.json"), "max_seq_length")
        or _count(sizes, *POSITION_KEYS),
        _count(sizes, *WIDTH_KEYS),
        *_size_and_time(first.shards() if first else exported),
    )


def _folder_prompting(folder: Path) -> Prompting:
    stated = read_object(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(stated, list):
        defaults = (each for each in stated if isinstance(each, dict) and each.get("name") == "default")
        stated = next(defaults, {}).get("template")
    template = read_start(folder / "chat_template.jinja").decode("utf-8-sig", "replace") or stated
    listed = b"".join(read_start(folder / name) for name in ADDED_TOKEN_FILES).decode(errors="replace")
    return Prompting(template if isinstance(template, str) else "", _has_infill_marks(set(listed.split('"'))))


def _has_infill_marks(tokens: Container[str]) -> bool:
    return any(all(mark in tokens for mark in marks) for marks in MARKS)


def _size_and_time(paths: list[Path]) -> tuple[int, float]:
    statuses = [path.stat() for path in paths]
    return sum(each.st_size for each in statuses), max((each.st_mtime for each in statuses), default=0.0)


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := config.get(key), dict) else {}


def _count(config: Mapping[str, Any], *keys: str) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int), 0)
