"""A rotation as a GGUF states it: keys, and tensors that divide its frequencies."""

import math
from typing import Any, NamedTuple

import torch

from halfbyte.kernels.ops import Rotary
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.rope import frequencies
from halfbyte.loaders.sources.gguf.rope import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS, yarn_magnitude
from halfbyte.loaders.spec import LongRotary

STILL = 1e30  # the divisor of a pair that does not turn
TRAINED = "rope.scaling.original_context_length"


class Rope(NamedTuple):
    keys: dict[str, Any]
    divisors: dict[str, list[float]]  # by tensor


def theta_of(rotary: Rotary) -> float:
    return _stated(rotary).number("rope_theta")


def describe_rope(rotary: Rotary, long: LongRotary | None, architecture: str) -> Rope:
    stated, divisors = _stated(rotary), {}
    trained = stated.count("original_max_position_embeddings")
    keys: dict[str, Any] = {
        "rope.freq_base": theta_of(rotary),
        "rope.dimension_count": 2 * len(rotary.frequencies),
    }
    magnitude, kind = rotary.magnitude, stated.text("rope_type")
    if architecture == "gemma4":
        divisors = {DIVISORS: _divisors(rotary)}
    elif kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": stated.number("factor")}
        if kind == "yarn":
            keys |= {TRAINED: trained, **_yarn_ramp(stated, architecture)}
            magnitude /= yarn_magnitude(stated.number("factor"))
    elif kind not in ("default", "dynamic"):
        divisors = {DIVISORS: _divisors(rotary)}
        if architecture == "phi3" or magnitude != 1:
            divisors = {
                LONG_DIVISORS: _divisors(long.rotary if long else rotary),
                SHORT_DIVISORS: divisors[DIVISORS],
            }
            keys |= {TRAINED: trained} | ({} if architecture == "phi3" else {"rope.scaling.type": "longrope"})
    if not math.isclose(magnitude, 1):
        keys["rope.scaling.attn_factor"] = magnitude
    if rotary.grid_pairs != (0, 0) and architecture != "qwen3next":
        keys["rope.dimension_sections"] = [*stated.ids("mrope_section"), 0]
    return Rope(keys, divisors)


def _stated(rotary: Rotary) -> Config:
    return Config("the rotary settings", rotary.stated)


def _yarn_ramp(stated: Config, architecture: str) -> dict[str, Any]:
    """Only the keys that the architecture has. A model that needs another is then refused."""
    if architecture == "gpt-oss":
        return {"rope.scaling.yarn_truncate": stated.flag("truncate", True)}
    usual = {"beta_fast": 32, "beta_slow": 1} if architecture == "mistral3" else {}
    return {f"rope.scaling.yarn_{key}": stated.number(key, value) for key, value in usual.items()}


def _divisors(rotary: Rotary) -> list[float]:
    plain = frequencies(2 * len(rotary.frequencies), theta_of(rotary))
    return (plain / torch.tensor(rotary.frequencies)).clamp(max=STILL).tolist()
