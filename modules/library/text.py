"""Turns a text file's bytes into text."""

import json


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. Every kind of line ending becomes a newline."""
    try:
        # It goes by the mark or the zero bytes alone. A statistical detector takes some Latin-1 for UTF-16.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not text; save it as UTF-8")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Without a second byte-order mark, or DOS's end-of-file mark.
    return text.lstrip("\ufeff").removesuffix("\x1a")
