"""How the user asks for a model to be loaded, flag by flag. `plan_load` resolves it.

It imports no torch, so the server's front process stays small and starts fast.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.model.rank_info import RankInfo

DEFAULT_SPECULATION = 7
KV_BITS = (8, 16)


@dataclass(frozen=True, slots=True)
class PromptCache:
    """Where prompts' pages are kept on disk, and the bound for all models together."""

    folder: Path
    limit_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadOptions:
    model: str  # a local model's name, a path, or a Hugging Face id
    model_dir: Path  # the first --model-dir, which downloads go to
    more_model_dirs: tuple[Path, ...] = ()
    bits: int | None = None  # --gptq-bits; 0 asks for unquantized weights
    family: str | None = None  # --gptq-model-type, as typed
    group_size: int | None = None  # --groupsize; -1 is per-channel
    kernels: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    cpu_only: bool = False  # --cpu
    threads: int | None = None
    context_size: int | None = None  # --ctx-size
    kv_bits: int | None = None  # --kv-bits; None is 16, unless it is remembered for the model
    exact_head: bool = False  # --exact-head: keep a quantized model's float output head in 16 bits
    tokenizer: str | None = None  # --tokenizer: named as `model` is
    mmproj: Path | None = None  # --mmproj: a GGUF with the tower for pictures
    chat_template: str | None = None  # in place of the model's own
    tensor_parallel: int = 1
    rank_info: RankInfo | None = None  # if the ranks are there already, as under torchrun
    gpu_layers: tuple[int, ...] = ()  # one total, or a running total for each GPU
    gpu_memory: tuple[int, ...] = ()  # the most bytes on each GPU
    cpu_memory: int | None = None
    auto_devices: bool = False
    cpu_moe: bool | None = None  # --cpu-moe; None is off, unless it is remembered for the model
    speculate: int = DEFAULT_SPECULATION  # the most tokens guessed for a step
    draft_model: str | None = None  # named as `model` is
    lora: LocalAdapter | None = None  # for the requests that name no model
    prompt_cache: PromptCache | None = None

    def for_model(self, name: str) -> Self:
        """The same flags for another model, without those that describe this one alone."""
        if self.model in ("", name):
            return replace(self, model=name)
        return replace(self, model=name, family=None, tokenizer=None, mmproj=None, lora=None)

    @property
    def model_dirs(self) -> tuple[Path, ...]:
        return (self.model_dir, *self.more_model_dirs)

    @property
    def places_layers(self) -> bool:
        return bool(
            self.gpu_layers or self.gpu_memory or self.cpu_memory or self.auto_devices or self.cpu_moe
        )


def checked_kv_bits(bits: int) -> int:
    if bits not in KV_BITS:
        raise ValueError(f"kv_bits is {bits}, but should be 8 or 16")
    return bits
