"""A GGUF's rotary settings, in the words of a Hugging Face config."""

import math
from typing import Any

from halfbyte.loaders.sources.gguf.settings import Settings, Sizes

TYPE = "rope.scaling.type"
MAX_FACTOR = 1e6


def rope_theta(settings: Settings) -> float:
    return settings.number("rope.freq_base", 10000.0, above=1, most=1e30)


def require_whole_heads(settings: Settings, sizes: Sizes) -> None:
    """Refuses a rotation of part of each head."""
    allowed = [sizes.head_dim]
    if "attention.head_dim" in settings:  # Ollama's converter, which gives this whatever the head's size
        allowed.append(sizes.hidden // sizes.heads)
    if settings.count("rope.dimension_count", sizes.head_dim) not in allowed:
        raise settings.wrong("rope.dimension_count", f"the size of a head, {sizes.head_dim}")
    if sizes.head_dim % 2:
        raise settings.wrong("attention.key_length", f"even; heads of {sizes.head_dim} cannot rotate")


def rotated_fraction(settings: Settings, sizes: Sizes) -> float:
    dimensions = settings.count("rope.dimension_count", sizes.head_dim, most=sizes.head_dim)
    if dimensions % 2:
        raise settings.wrong("rope.dimension_count", "even")
    fraction = dimensions / sizes.head_dim
    # Readers multiply it out again and round down.
    return fraction if int(fraction * sizes.head_dim) == dimensions else math.nextafter(fraction, 1)


def rope_scaling(settings: Settings, sizes: Sizes, divisors: list[float] | None) -> dict[str, Any] | None:
    """`divisors` are the values of rope_freqs.weight, one for each frequency."""
    kind = settings.get(TYPE, "linear")
    if kind not in ("none", "linear", "yarn"):
        raise settings.wrong(TYPE, "a scaling that halfbyte supports (none, linear, yarn)")
    key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    unscaled = settings.get(key, 0) == 0 or kind == "none"
    factor = 1.0 if unscaled else settings.number(key, above=1 / MAX_FACTOR, most=MAX_FACTOR)
    trained = settings.count("rope.scaling.original_context_length", 0, least=0) or sizes.positions
    if kind == "yarn":
        if divisors:
            raise settings.wrong(TYPE, "none or linear in a file that has rope_freqs.weight")
        return _yarn(settings, factor, trained)
    if divisors:
        # The file keeps the result of Llama 3's scaling and not its settings. LongRoPE can state any result.
        table = [divisor * factor for divisor in divisors]
        return {
            "rope_type": "longrope",
            "short_factor": table,
            "long_factor": table,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": sizes.positions,
        }
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn(settings: Settings, factor: float, trained: int) -> dict[str, Any]:
    def number(key: str, default: float) -> float:
        return settings.number(f"rope.scaling.{key}", default, above=1e-3, most=1e3)

    # `yarn_attn_factor` is not read, as in llama.cpp. The converter fills it from either of two fields, of
    # which one replaces this magnitude and the other multiplies it, so the file does not say what it means.
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": trained,
        "attention_factor": magnitude * number("attn_factor", 1),
        "beta_fast": number("yarn_beta_fast", 32),
        "beta_slow": number("yarn_beta_slow", 1),
        "truncate": settings.flag("rope.scaling.yarn_truncate", True),
    }
