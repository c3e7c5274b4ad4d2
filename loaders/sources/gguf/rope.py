"""A GGUF's rotary settings, in the words of a Hugging Face config."""

import math
from typing import Any

from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

TYPE = "rope.scaling.type"
SECTIONS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")  # the last two are Ollama's
MAX_FACTOR = 1e6
DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS, LONG_DIVISORS = "rope_factors_short.weight", "rope_factors_long.weight"


def rope_theta(settings: Settings, key: str = "rope.freq_base", default: float = 10000.0) -> float:
    return settings.number(key, default, above=1, most=1e30)


def require_whole_heads(settings: Settings, sizes: Sizes) -> None:
    """Refuses a rotation of part of each head."""
    allowed = [sizes.head_dim]
    if "attention.head_dim" in settings:  # Ollama's converter, which gives this whatever the head's size
        allowed.append(sizes.hidden // sizes.heads)
    if settings.count("rope.dimension_count", sizes.head_dim) not in allowed:
        raise settings.wrong("rope.dimension_count", f"the size of a head, {sizes.head_dim}")
    if sizes.head_dim % 2:
        raise settings.wrong("attention.key_length", f"even; heads of {sizes.head_dim} cannot rotate")


def rotated_dimensions(settings: Settings, sizes: Sizes) -> int:
    dimensions = settings.count("rope.dimension_count", sizes.head_dim, most=sizes.head_dim)
    if dimensions % 2:
        raise settings.wrong("rope.dimension_count", "even")
    return dimensions


def fraction(dimensions: int, head_dim: int) -> float:
    """Readers multiply it out again and round down."""
    share = dimensions / head_dim
    return share if int(share * head_dim) == dimensions else math.nextafter(share, 1)


def whole_heads(
    settings: Settings, sizes: Sizes, stored: StoredTensors, kind: str = "linear"
) -> dict[str, Any]:
    """`rope_parameters` for heads that turn whole. `kind` is the scaling of a file that names none."""
    require_whole_heads(settings, sizes)
    scaling = rope_scaling(settings, sizes, stored, sizes.head_dim, kind)
    return {"rope_type": "default", "rope_theta": rope_theta(settings), **(scaling or {})}


def part_of_heads(settings: Settings, sizes: Sizes, stored: StoredTensors) -> dict[str, Any]:
    """`rope_parameters` for heads whose first dimensions turn."""
    dimensions = rotated_dimensions(settings, sizes)
    return {
        "rope_type": "default",
        "rope_theta": rope_theta(settings),
        "partial_rotary_factor": fraction(dimensions, sizes.head_dim),
        **(rope_scaling(settings, sizes, stored, dimensions) or {}),
    }


def grid_sections(settings: Settings) -> dict[str, Any]:
    """What `rope_parameters` says of the pairs that follow a picture's time, rows and columns, if any."""
    key = next((key for key in SECTIONS if key in settings), None)
    if key is None:
        return {}
    sections = settings.get(key)
    return {"mrope_section": sections[:3] if isinstance(sections, list) else [sections] * 3}


def trained_positions(settings: Settings, sizes: Sizes) -> int:
    return settings.count("rope.scaling.original_context_length", 0, least=0) or sizes.positions


def rope_scaling(
    settings: Settings, sizes: Sizes, stored: StoredTensors, dimensions: int, kind: str = "linear"
) -> dict[str, Any] | None:
    kind = settings.get(TYPE, kind) or kind
    has_two_tables = SHORT_DIVISORS in stored or LONG_DIVISORS in stored
    if kind not in ("none", "default", "linear", "yarn") and not (kind == "longrope" and has_two_tables):
        raise settings.wrong(TYPE, "none, linear, yarn, or longrope with its tables")
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    unscaled = settings.get(key, 0) == 0 or kind in ("none", "default")
    factor = 1.0 if unscaled else settings.number(key, above=1 / MAX_FACTOR, most=MAX_FACTOR)
    trained = trained_positions(settings, sizes)
    if kind == "yarn":
        if DIVISORS in stored:
            raise settings.wrong(TYPE, f"none or linear in a file that has {DIVISORS}")
        return _yarn(settings, factor, trained)

    def divisors(name: str) -> list[float]:
        return [divisor * factor for divisor in stored.take_divisors(name, dimensions // 2)]

    if has_two_tables:
        return {
            "rope_type": "longrope",
            "short_factor": divisors(SHORT_DIVISORS),
            "long_factor": divisors(LONG_DIVISORS),
            "factor": max(sizes.positions / trained, 1.0),
            "attention_factor": _yarn_number(settings, "attn_factor", 1),
            "original_max_position_embeddings": trained,
        }
    if DIVISORS in stored:
        # The file keeps the result of Llama 3's scaling and not its settings. LongRoPE can state any result.
        table = divisors(DIVISORS)
        return {
            "rope_type": "longrope",
            "short_factor": table,
            "long_factor": table,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": sizes.positions,
        }
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_number(settings: Settings, key: str, default: float) -> float:
    return settings.nonzero(f"rope.scaling.{key}", above=1e-3, most=1e3) or default


def _yarn(settings: Settings, factor: float, trained: int) -> dict[str, Any]:
    # `yarn_attn_factor` is not read, as in llama.cpp. The converter fills it from either of two fields, of
    # which one replaces this magnitude and the other multiplies it, so the file does not say what it means.
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": trained,
        "attention_factor": yarn_magnitude(factor) * _yarn_number(settings, "attn_factor", 1),
        "beta_fast": _yarn_number(settings, "yarn_beta_fast", 32.0),
        "beta_slow": _yarn_number(settings, "yarn_beta_slow", 1.0),
        "truncate": settings.flag("rope.scaling.yarn_truncate", True),
    }
