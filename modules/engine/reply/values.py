"""Reads one argument's value, in JSON, as a Python literal, or as bare text that a schema gives a type."""

import ast
import json
import re
import sys
import warnings
from typing import Any

from halfbyte.loaders.tokenizer.tokenizer import SURROGATE
from halfbyte.modules.engine.reply.schema_types import TYPE_NAMES

UNREADABLE = (ValueError, SyntaxError, RecursionError, MemoryError, TypeError)
CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
QUOTED = r"""(?P<quoted>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""


def from_json(text: str) -> Any:
    """A number beyond floats becomes the nearest one, since JSON has no infinity to write."""
    largest = sys.float_info.max
    return json.loads(
        text, strict=False, parse_float=lambda digits: max(-largest, min(float(digits), largest))
    )


def as_json(value: object) -> str:
    """Raises ValueError for what JSON cannot hold."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return json.dumps(value) if SURROGATE.search(text) else text  # JSON holds one only as an escape


def bare_value(text: str, types: frozenset[str]) -> Any:
    """`types` are those that the schema allows, or none for any. What fits none of them stays text."""
    if wrapped := CDATA.fullmatch(text):
        text = wrapped[1]
    if types == {"string"}:
        return text
    try:
        value, end = literal(text, 0, None)
        as_json(value)
    except UNREADABLE:
        return text
    kind = TYPE_NAMES[type(value)]
    fits = not types or kind in types or (kind == "integer" and "number" in types) or "string" not in types
    is_quoted = kind == "string" and (not types or "string" in types)
    return value if fits and not is_quoted and not text[end:].strip() else text


def literal(text: str, start: int, quote: str | None) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Keys may be bare, and strings raw between two `quote`."""
    raw = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}" if quote else "(?P<raw>(?!))"
    token = re.compile(
        rf"\s*(?:{raw}|{QUOTED}|(?P<sign>[][{{}},:])|(?P<word>[^][\s{{}}(),:]+)(?P<key>(?=\s*:))?)", re.DOTALL
    )
    parts, depth, position = [], 0, start
    while found := token.match(text, position):
        position = found.end()
        if found["sign"]:
            depth += (found["sign"] in "[{") - (found["sign"] in "]}")
            parts.append(found["sign"])
        elif found["word"]:
            is_key = depth and found["key"] is not None
            parts.append(
                json.dumps(found["word"]) if is_key else PYTHON_WORDS.get(found["word"], found["word"])
            )
        else:
            parts.append(json.dumps(found["raw"] if found["quoted"] is None else _unquoted(found["quoted"])))
        if depth <= 0:
            return from_json("".join(parts)), position
    raise ValueError("the value does not end")


def _unquoted(quoted: str) -> str:
    if quoted[0] == '"':
        return str(json.loads(quoted, strict=False))
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        return str(ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r")))
