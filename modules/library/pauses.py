"""Hooks that let other threads run while a large JSON text is parsed or checked."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def let_others_run(value: T) -> T:
    """json and pydantic keep the GIL from start to end, unless they call a Python function on the way."""
    return value


PAUSES: Mapping[str, Any] = {  # for `json.loads`
    "object_hook": let_others_run,
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
}
