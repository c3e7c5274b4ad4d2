"""What a loaded model is. It imports no torch and can be pickled, so it crosses between processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from halfbyte.loaders.task import Task


@dataclass(frozen=True, slots=True)
class ChatDefaults:
    """What a model brings to a chat that has none of its own."""

    system: str = ""
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class HeadShares:
    """What a guess by the model's own draft head reads, as shares of the weights that a step reads."""

    guess: float  # to make it
    other_experts: float  # to check it: those that its row chooses, and the row before it does not


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    name: str  # the one that it is listed under, or else its folder's or file's
    folder: Path
    family: str
    format: str  # float, rtn (rounded while loading), or the files' format, such as gptq or marlin
    bits: int  # 16 for float; with mixed bits, the model-wide setting
    group_size: int | None  # -1 is per-channel; None for float
    file_type: str | None = None  # a GGUF's name for its mix of types, such as Q4_K_M
    rounding_note: str = ""  # what rounding while loading cost, and how to do better
    kernels: str  # the backend's description
    context_size: int
    max_context_size: int | None = None  # the model's own
    context_note: str = ""  # why the default context is shorter than that, and the way out
    vocab_size: int
    weight_bytes: int  # what one step reads
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # for what a request leaves unset
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)
    task: Task = "generate"
    chat_template: str | None = None
    can_infill: bool = False  # it has the tokens for filling in the middle
    sees: bool = False  # it takes pictures
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # such as {"bos_token": "<s>"}

    @property
    def precision(self) -> str:
        """Such as "4-bit" or "Q4_K_M"."""
        return self.file_type or f"{self.bits}-bit"

    @property
    def context_advice(self) -> str:
        """What a prompt that is too long is told about the context."""
        if self.context_note:
            return self.context_note
        if self.max_context_size and self.context_size < self.max_context_size:
            return f"The model takes up to {self.max_context_size:,} tokens; to have more, raise --ctx-size"
        return "This is the longest context that the model has"

    @property
    def summary(self) -> str:
        """One line for the log, such as "llama, gptq, 4-bit, group size 128" or "llama, GGUF Q4_K_M"."""
        if self.file_type:
            return f"{self.family}, GGUF {self.file_type}"
        parts = [self.family, self.format, self.precision]
        if self.group_size is not None:
            parts.append("per-channel" if self.group_size == -1 else f"group size {self.group_size}")
        return ", ".join(parts)
