"""Keeps text from acting on the terminal that shows it."""

import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # all but tab and newline


def printable(text: str) -> str:
    """With each control character spelled out, since a model or a file's name may hold escape sequences."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
