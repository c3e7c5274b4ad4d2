"""The flags that choose among a model's copies. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WeightChoice:
    """What the user asked for. None leaves a setting to the files."""

    bits: int | None = None  # --gptq-bits; 0 asks for unquantized weights
    group_size: int | None = None  # --groupsize; -1 is per-channel
    family: str | None = None  # --gptq-model-type, as typed


ANY_WEIGHTS = WeightChoice()
