"""A request's `options` and `keep_alive`."""

import math
import re
from collections.abc import Mapping
from itertools import chain
from typing import ClassVar

from halfbyte.modules.api.fields import ALIASES, UNSUPPORTED, UNSUPPORTED_OFF_AT_ONE
from halfbyte.modules.api.llamacpp.samplers import Samplers
from halfbyte.modules.engine.errors import RequestError

# How Ollama loads a model, which here the server's flags decide, and the settings of what is never on.
NO_EFFECT = (
    "draft_num_predict",
    "embedding_only",
    "f16_kv",
    "logits_all",
    "low_vram",
    "main_gpu",
    "mirostat_eta",
    "mirostat_tau",
    "num_batch",
    "num_ctx",
    "num_gpu",
    "num_gqa",
    "num_keep",
    "num_thread",
    "numa",
    "use_mlock",
    "use_mmap",
    "vocab_only",
)
KNOWN = frozenset(chain(NO_EFFECT, UNSUPPORTED, UNSUPPORTED_OFF_AT_ONE, *ALIASES.values()))

UNIT_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\u00b5s": 1e-6,
    "\u03bcs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
PART = re.compile(rf"({NUMBER})({'|'.join(UNIT_SECONDS)})")
DURATION = re.compile(rf"[-+]?(?:(?P<seconds>{NUMBER})|(?:{PART.pattern})+)")
MAX_DURATION_CHARACTERS = 100
CENTURY_SECONDS = 100 * 365 * 24 * 3600


class Options(Samplers):
    top_p: float = 0.9
    min_p: float = 0.0

    # Clients send num_ctx with every request, mostly as a guess, so it cuts nothing.
    OWN_ALIASES: ClassVar[Mapping[str, tuple[str, ...]]] = {"truncation_length": ()}

    def ignored(self) -> list[str]:
        """Unknown options are named too, as Ollama's log does."""
        unknown = [name for name in self.model_extra or () if name not in KNOWN]
        return [f"options.{name}" for name in dict.fromkeys([*super().ignored(), *unknown])]


def keep_alive_seconds(value: float | str) -> float | None:
    """From a number of seconds or one of Go's durations, such as "1h30m". None is for ever."""
    seconds = _duration(value.strip()) if isinstance(value, str) else value
    if math.isnan(seconds):
        message = f'keep_alive is {value!a:.80}; send seconds, or a duration such as "5m" or "1h30m"'
        raise RequestError(message, "keep_alive")
    return seconds if 0 <= seconds < CENTURY_SECONDS else None


def _duration(text: str) -> float:
    if len(text) > MAX_DURATION_CHARACTERS or not (match := DURATION.fullmatch(text)):
        return math.nan
    parts = (float(number) * UNIT_SECONDS[unit] for number, unit in PART.findall(text))
    seconds = float(match["seconds"] or 0) + sum(parts)
    return -seconds if text.startswith("-") else seconds
