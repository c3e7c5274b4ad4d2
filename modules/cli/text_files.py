"""Reads a text file that the user names."""

from pathlib import Path

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.text import decode


def read_text(path: Path) -> str:
    try:
        return decode(path.expanduser().read_bytes())
    except ValueError as error:
        raise HalfbyteError(f"{path}: {error}") from None
