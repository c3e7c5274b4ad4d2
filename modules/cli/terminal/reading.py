"""Reads a person's messages, with readline's editing and history."""

import contextlib

BLOCK = '"""'


def enable_editing() -> None:
    with contextlib.suppress(ImportError):  # Python can be built without it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message


def read_message() -> str | None:
    """A line, or the lines between two of BLOCK. None is the end of the input."""
    try:
        line = input("> ")
        if line.strip() != BLOCK:
            return line.rstrip()
        lines = []
        while (line := input("| ")).strip() != BLOCK:
            lines.append(line)
        return "\n".join(lines)
    except EOFError:
        print()
        return None
