"""The eviction policy: which loaded models leave, so that another has a place and the memory."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")


class Resident(NamedTuple):
    is_busy: bool
    last_used: float
    held_bytes: int  # of the memory that is short


def choose_evicted(residents: Mapping[Key, Resident], extra_models: int, missing_bytes: int) -> list[Key]:
    """The idle models, from the one used longest ago, and then the busy ones, until there is room.

    The caller waits for any that are busy. If nothing makes room, all that hold any of the memory leave,
    since the need is only an estimate and the loader has the last word.
    """
    evicted: list[Key] = []
    for key, resident in sorted(residents.items(), key=lambda item: (item[1].is_busy, item[1].last_used)):
        if len(evicted) < extra_models or (missing_bytes > 0 and resident.held_bytes):
            evicted.append(key)
            missing_bytes -= resident.held_bytes
    return evicted
