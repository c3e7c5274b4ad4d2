"""Rotary frequencies from a config, in the old spellings and the new, with or without scaling."""

import math

import torch
from torch import Tensor

from halfbyte.kernels.ops import Rotary
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError, UnsupportedError

OLD_SPELLINGS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}


def frequencies(dimensions: int, base: float = 10000.0) -> Tensor:
    """float32 [dimensions / 2], rounded as in training."""
    return 1.0 / base ** (torch.arange(0, dimensions, 2).float() / dimensions)


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rotary(
    config: Config, head_dim: int, positions: int, default_fraction: float | None = None
) -> tuple[Rotary, int]:
    """The rotation, and the positions that it is good for. With no `default_fraction`, whole heads turn."""
    section = rope_section(config)
    outer = {new: config.number(old) for old, new in OLD_SPELLINGS.items() if old in config}
    rope = Config(section.source, {**outer, **section.values})
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise UnsupportedError(f"{rope.source} differs from layer to layer, which halfbyte does not support")
    fraction = rope.number("partial_rotary_factor", default_fraction or 1.0)
    type_key = rope.spelling("rope_type", "type")
    kind = rope.keyword(type_key, "default")
    dimensions = head_dim if kind == "proportional" else int(head_dim * fraction)
    if fraction != 1 and default_fraction is None and kind != "proportional":
        raise rope.unsupported("partial_rotary_factor", "1 in this family")
    if dimensions % 2 or not 0 < dimensions <= head_dim:
        raise LoadError(f"{config.source} rotates {dimensions} of {head_dim} dimensions, which are not pairs")

    base = rope.number("rope_theta", 10000.0)
    if base <= 1:
        raise rope.wrong("rope_theta", "more than 1")
    turns, magnitude = frequencies(dimensions, base), 1.0
    trained_positions = rope.count("original_max_position_embeddings", positions)
    match kind:
        case "default" | "dynamic":  # dynamic scaling begins only past `positions`
            pass
        case "linear":
            turns = turns / rope.number("factor")
        case "proportional":  # the whole head is in pairs, of which the slow ones stand still
            turns = turns / rope.number("factor", 1.0)
            turns[int(fraction * head_dim // 2) :] = 0
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            cycles = trained_positions * turns / (2 * math.pi)
            turns = _blend(turns, rope.number("factor"), (high - cycles) / max(high - low, 1e-6))
        case "yarn":
            factor = rope.number("factor", positions / trained_positions)
            turns = _blend(turns, factor, _yarn_ramp(rope, dimensions, base, trained_positions))
            magnitude = _yarn_magnitude(rope, factor)
            positions = max(positions, int(trained_positions * factor))
            rope = rope.with_values(factor=factor)
        case "longrope" if rope.get("long_factor") and rope.get("long_factor") == rope.get("short_factor"):
            turns = turns / _divisors(rope, len(turns))
            magnitude = _longrope_magnitude(rope, positions, trained_positions)
        case _:
            raise rope.unsupported(
                type_key, "a scaling that halfbyte supports (linear, dynamic, llama3, yarn)"
            )
    stated = rope.with_values(
        rope_type=kind, rope_theta=base, original_max_position_embeddings=trained_positions
    )
    return Rotary(tuple(turns.tolist()), magnitude=magnitude, stated=stated.values), positions


def _blend(turns: Tensor, factor: float, slowed: Tensor) -> Tensor:
    """Each frequency as it is where `slowed` is 0 or less, and divided by `factor` where it is 1 or more."""
    return torch.lerp(turns, turns / factor, slowed.clamp(0, 1))


def _divisors(rope: Config, count: int) -> Tensor:
    """LongRoPE's table, where it has the same one for short and long texts."""
    items = rope.items("long_factor")
    if len(items) != count:
        raise rope.wrong("long_factor", f"a list of {count} numbers")
    return torch.tensor([Config(rope.source, {"long_factor": item}).number("long_factor") for item in items])


def _longrope_magnitude(rope: Config, positions: int, trained_positions: int) -> float:
    factor = max(rope.number("factor", positions / trained_positions), 1)
    return rope.number("attention_factor", math.sqrt(1 + math.log(factor, max(trained_positions, 2))))


def _yarn_ramp(rope: Config, dimensions: int, base: float, trained_positions: int) -> Tensor:
    def pair_with(cycles: float) -> float:
        return dimensions / 2 * math.log(trained_positions / (2 * math.pi * cycles), base)

    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dimensions - 1)
    return (torch.arange(dimensions // 2) - first) / ((last - first) or 0.001)


def _yarn_magnitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return rope.number("attention_factor", default)
