"""The sampler fields with llama.cpp's defaults and meanings, which Ollama shares."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, model_validator

from halfbyte.modules.api.fields import GenerationFields

ANY_SEED = 2**32 - 1  # -1, unsigned
NAMES = {"repetition_penalty": "repeat_penalty", "repetition_penalty_range": "repeat_last_n"}
FRACTIONS = ("top_p", "min_p", "typical_p", "xtc_threshold", "xtc_probability")
PENALTIES_OFF: Mapping[str, float] = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class Samplers(GenerationFields):
    """A model's own defaults still come before these."""

    temperature: float = Field(0.8, description="0 or less is greedy")
    top_k: int = Field(40, description="0 or less is off")
    top_p: float = 0.95
    min_p: float = 0.05
    repetition_penalty_range: int = Field(64, description="0 turns the penalties off, and -1 is all tokens")
    dry_penalty_last_n: int = Field(-1, description="0 turns DRY off, and -1 is all tokens")
    temperature_last: bool = True

    @model_validator(mode="after")
    def _as_llama_cpp_reads_them(self) -> Self:
        """Only what changes is assigned, since that marks a field as given."""
        values: dict[str, float | None] = {name: min(max(getattr(self, name), 0), 1) for name in FRACTIONS}
        values |= {"temperature": max(self.temperature, 0), "top_k": max(self.top_k, 0)}
        if self.max_tokens is not None and self.max_tokens < 0:
            values["max_tokens"] = None
        if self.seed == ANY_SEED:
            values["seed"] = None
        if self.dry_penalty_last_n == 0:
            values["dry_multiplier"] = 0
        values = {name: value for name, value in values.items() if value != getattr(self, name)}
        if self.repetition_penalty_range == 0:
            values |= PENALTIES_OFF
        for name, value in values.items():
            setattr(self, name, value)
        return self
