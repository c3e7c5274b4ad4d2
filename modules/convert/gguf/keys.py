"""All the keys of a planned file, with their types, and the size of its header."""

import re
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType, GGUFWriter

from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.gguf.metadata import NUMBERS
from halfbyte.loaders.sources.gguf.shards import is_gguf, read_shards
from halfbyte.loaders.tokenizer.gguf.backend import PHI3_KEEPS_SPACE_AFTER
from halfbyte.loaders.tokenizer.gguf.dialect import rule_name, starts_with_space, tokenizer_kind
from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.modules.convert.gguf.settings import FileSettings
from halfbyte.modules.convert.gguf.tensors import FileTensor
from halfbyte.modules.convert.gguf.vocabulary import add_vocabulary
from halfbyte.modules.convert.output import ConvertError

FILE_TYPE, NAME = "general.file_type", "general.name"
PHI3 = re.compile("(phi)-?3", re.IGNORECASE)
TOKENIZER = "tokenizer."
BY_TOKEN = tuple(f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type"))
# A source's keys that describe its own file, and not the model.
OF_THE_FILE = re.compile(
    r"(split|quantize)\..*|general\.(architecture|alignment|file_type|quantization_version)"
)
# A source's settings that no spec holds: they are for other programs, or for pictures.
KEPT_SETTINGS = ("vocab_size", "rope.dimension_sections", "n_deepstack_layers", "deepstack_mapping")
PREAMBLE_BYTES = struct.calcsize("<4sIQQ")


def kept_settings(source: Header | None) -> dict[str, Any]:
    keys = {key: f"{source.architecture}.{key}" for key in KEPT_SETTINGS} if source else {}
    return {key: source.metadata[name] for key, name in keys.items() if source and name in source.metadata}


def file_keys(
    checkpoint: NativeCheckpoint, settings: FileSettings, source: Header | None
) -> dict[str, GGUFValue]:
    """The settings come before the vocabulary, where a program that lists models stops reading."""
    writer = GGUFWriter(None, settings.architecture)
    writer.add_type("model")
    writer.add_file_type(0)  # the writer sets it
    writer.add_quantization_version(GGML_QUANT_VERSION)
    (keys,) = writer.kv_data
    if source:
        others = (
            key for key in source.metadata if not key.startswith((f"{source.architecture}.", TOKENIZER))
        )
        keys |= _copies(source, (key for key in others if not OF_THE_FILE.fullmatch(key)))
    name = (source and source.metadata.text(NAME)) or checkpoint.name.encode(errors="replace").decode()
    keys[NAME] = GGUFValue(_fitting_name(name, checkpoint), GGUFValueType.STRING)
    for key, value in settings.keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        keys[f"{settings.architecture}.{key}"] = GGUFValue(value, kind)
    rows, tokenizer = checkpoint.spec.vocab_size, checkpoint.source.tokenizer_folder
    if is_gguf(tokenizer):
        return keys | _copied_vocabulary(read_shards(tokenizer)[0], rows)
    add_vocabulary(writer, checkpoint.source, rows)
    return keys


def header_bytes(keys: Mapping[str, GGUFValue], tensors: Iterable[FileTensor]) -> int:
    """Before its padding. No tensor's type changes it."""
    in_keys = sum(_string_bytes(key) + 4 + _value_bytes(value) for key, value in keys.items())
    in_entries = sum(_string_bytes(one.name) + struct.calcsize(f"<I{len(one.shape)}QIQ") for one in tensors)
    return PREAMBLE_BYTES + in_keys + in_entries


def _fitting_name(name: str, checkpoint: NativeCheckpoint) -> str:
    """A name that has `Phi-3` just if control tokens take the spaces after them, as readers conclude from it.

    llama.cpp does not load a file of such a name that lacks one of Phi-3's tokens.
    """
    if checkpoint.spec.family != "phi3" and not PHI3.search(name):
        return name
    backend = checkpoint.source.tokenizer().backend
    has_tokens = None not in map(backend.token_to_id, ("</s>", *PHI3_KEEPS_SPACE_AFTER))
    if has_tokens and any(token.rstrip for token in backend.get_added_tokens_decoder().values()):
        return name if PHI3.search(name) else f"{name} (Phi-3)"
    return PHI3.sub(r"\1 3", name)


def _copies(header: Header, keys: Iterable[str]) -> dict[str, GGUFValue]:
    """The package writes no empty array, which says no more than an absent one."""
    stored = {key: header.metadata.as_stored(key) for key in keys if header.metadata.array_length(key) != 0}
    return {
        key: GGUFValue(value, GGUFValueType(kind), None if items is None else GGUFValueType(items))
        for key, (value, kind, items) in stored.items()
    }


def _copied_vocabulary(header: Header, rows: int) -> dict[str, GGUFValue]:
    """llama.cpp needs as many tokens as the embeddings have rows. Some of Ollama's files list more."""
    tokens = header.metadata.array_length(BY_TOKEN[0]) or 0
    if tokens < rows:
        raise ConvertError(
            f"{header.path} lists {tokens:,} tokens, and the model has {rows:,}; "
            "give --tokenizer the folder of the original model"
        )
    keys = _copies(header, (key for key in header.metadata if key.startswith(TOKENIZER)))
    for key in BY_TOKEN:
        if key in keys and keys[key].type == GGUFValueType.ARRAY:
            keys[key].value = keys[key].value[:rows]
    return keys | _corrections(Fields(header.metadata, header.path))


def _corrections(fields: Fields) -> dict[str, GGUFValue]:
    """What Ollama's and early files misstate or leave out, as the reader takes it."""
    values: dict[str, str | bool] = {"model": tokenizer_kind(fields)}
    if values["model"] == "gpt2":
        values["pre"] = rule_name(fields, set(fields.require("tokens")))
    elif values["model"] == "llama" and not starts_with_space(fields):
        values["add_space_prefix"] = False
    return {
        fields.prefix + key: GGUFValue(value, GGUFValueType.get_type(value)) for key, value in values.items()
    }


def _string_bytes(text: str | bytes) -> int:
    return 8 + len(text.encode() if isinstance(text, str) else text)


def _value_bytes(value: GGUFValue) -> int:
    items, kind, lead = [value.value], value.type, 0
    if kind == GGUFValueType.ARRAY:
        items, lead = value.value, struct.calcsize("<IQ")
        found = GGUFValueType.UINT8 if isinstance(items, bytes) else GGUFValueType.get_type(items[0])
        kind = found if value.sub_type is None else value.sub_type
    return lead + (
        sum(map(_string_bytes, items)) if kind == GGUFValueType.STRING else len(items) * NUMBERS[kind][1]
    )
