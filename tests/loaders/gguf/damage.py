"""Builds and edits GGUF bytes that no writer would give, and checks how they are refused."""

import struct
import tracemalloc

import pytest

from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.errors import LoadError


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def key(name, value_type, value):
    return string(name) + struct.pack("<I", value_type) + value


def array(name, item_type, count, items=b""):
    return key(name, 9, struct.pack("<IQ", item_type, count) + items)


def entry(name, sizes=(32,), type_id=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}qIQ", len(sizes), *sizes, type_id, offset)


def container(keys=(), tensors=(), *, counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors]) + bytes(1024)


def check_message(error, folder):
    """The error is one short line, which names a file and speaks in a GGUF's words."""
    message = str(error)
    assert str(folder) in message
    words = message.replace(str(folder), "")
    assert words.isprintable()
    assert len(words) < 450
    assert not any(
        word in words for word in ("config.json", "self_attn", "model.layers", "lm_head", "torch.")
    )
    return message


def refusal(path, read=open_checkpoint):
    """The message with which a file is refused, once that is seen to take little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(LoadError) as caught:
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    return check_message(caught.value, path.parent)
