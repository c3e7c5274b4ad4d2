"""The sampler settings that a GGUF recommends, under `general.sampling.`."""

import logging
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

PREFIX = "general.sampling."
LARGE = 2**31 - 1
# The file's key: the request's name for it, its type, and its lowest and highest values. -1 is off, or all.
SAMPLERS = {
    "temp": ("temperature", float, 0, 1000),
    "top_k": ("top_k", int, -1, LARGE),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "penalty_repeat": ("repetition_penalty", float, 0.01, 100),
    "penalty_last_n": ("repetition_penalty_range", int, -1, LARGE),
    "xtc_probability": ("xtc_probability", float, 0, 1),
    "xtc_threshold": ("xtc_threshold", float, 0, 1),
}
MIROSTAT_SETTINGS = ("mirostat_tau", "mirostat_eta")  # they mean nothing unless `mirostat` is on


def gguf_sampling_defaults(metadata: Mapping[str, Any], path: Path) -> dict[str, float]:
    """The settings by a request's names. They are only advice, so one that is unusable gets a warning."""
    defaults: dict[str, float] = {}
    ignored = []
    for key in (key.removeprefix(PREFIX) for key in metadata if key.startswith(PREFIX)):
        value = metadata[PREFIX + key]
        if key in SAMPLERS and type(value) in (int, float):
            name, kind, lowest, highest = SAMPLERS[key]
            value = float(f"{value:.7g}") if kind is float else value  # 0.7 is not exact in float32
            if lowest <= value <= highest and value == kind(value):
                defaults[name] = kind(max(value, 0))
                continue
        if key not in MIROSTAT_SETTINGS and (key, value) != ("mirostat", 0):
            ignored.append(f"{reprlib.repr(key)} = {reprlib.repr(value)}")
    if metadata.get(PREFIX + "penalty_last_n") == 0:  # to llama.cpp no tokens, and to us all of them
        defaults.pop("repetition_penalty_range", None)
        defaults["repetition_penalty"] = 1.0
    if ignored:
        logger.warning(
            "%s: ignoring sampling defaults that are unsupported or out of range: %s",
            path.name,
            ", ".join(ignored[:10]),
        )
    return defaults
