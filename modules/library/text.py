"""Decodes text as people save it."""

import json
import re


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. Every kind of line ending becomes a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff")).removesuffix("\x1a")
