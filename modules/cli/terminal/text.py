"""Writes text to a terminal, and keeps it from acting on that terminal."""

import os
import re
import sys
from typing import TextIO

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # all but tab and newline


def printable(text: str) -> str:
    """With each control character spelled out, since a model or a file's name may hold escape sequences."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def write(text: str, stream: TextIO) -> None:
    """At once. A file or a pipe gets the text as it is."""
    print(printable(text) if stream.isatty() else text, end="", file=stream, flush=True)


def remark(text: str, end: str = "\n") -> None:
    """Writes to stderr, dimmed in a terminal."""
    if text or end:
        is_styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        shown = printable(text)
        print(f"\x1b[2m{shown}\x1b[0m" if is_styled else shown, end=end, file=sys.stderr, flush=True)
