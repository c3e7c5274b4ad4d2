"""The load plan: the user's options, resolved once into the parts that each step of loading needs.

It imports no torch. Nothing else in this folder reads LoadOptions.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from halfbyte.kernels.host import default_threads
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.model.options import LoadOptions, PromptCache
from halfbyte.modules.model.rank_info import RankInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """Which model to load, and how to hold its weights. It is the same on every rank."""

    name: str
    weights: WeightChoice = ANY_WEIGHTS
    exact_head: bool = False
    random: bool = False  # `name` is a shape, to be given random weights
    act_order: bool = False  # of those weights

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """The reverse of `dataclasses.asdict`."""
        return replace(cls(**values), weights=WeightChoice(**values["weights"]))


@dataclass(frozen=True, slots=True)
class BackendChoice:
    """Which kernels this process may use."""

    kernels: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    threads: int | None = None  # None is one for each physical performance core
    cpu_only: bool = False


@dataclass(frozen=True, slots=True)
class Offload:
    """Whole layers on one machine's devices: as many on GPUs as these limits and the free memory allow."""

    gpu_layers: tuple[int, ...] = ()  # one total, or a running total for each GPU
    gpu_memory: tuple[int, ...] = ()  # the most bytes on each GPU
    cpu_memory: int | None = None
    asked_for: bool = False  # by a flag, so the placement is shown and is no cause for a warning
    cpu_moe: bool = False  # the routed experts of layers on GPUs stay on the CPU


@dataclass(frozen=True, slots=True)
class TensorParallel:
    """Every layer split among several ranks."""

    ranks: int
    rank_info: RankInfo | None = None  # if the ranks are there already, as under torchrun


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadPlan:
    model: ModelRequest
    model_dirs: tuple[Path, ...]
    backend: BackendChoice
    placement: Offload | TensorParallel
    tokenizer: str | None = None  # another model's, to use in place of its own
    mmproj: Path | None = None  # the tower for pictures, in place of any that is found
    chat_template: str | None = None
    context_size: int | None = None
    kv_bits: int = 16
    speculate: int = 0
    draft: "LoadPlan | None" = None
    lora: LocalAdapter | None = None
    prompt_cache: PromptCache | None = None


def plan_load(options: LoadOptions) -> LoadPlan:
    placement: Offload | TensorParallel
    if options.tensor_parallel > 1:
        placement = TensorParallel(options.tensor_parallel, options.rank_info)
        if options.cpu_moe:  # the command line refuses the pair, so this was remembered or sent with a load
            logger.warning("Tensor parallelism splits the experts among its ranks, so --cpu-moe is left out")
    else:
        limits = options.gpu_layers, options.gpu_memory, options.cpu_memory
        placement = Offload(*limits, options.places_layers, bool(options.cpu_moe))
    weights = WeightChoice(options.bits, options.group_size, options.family)
    return LoadPlan(
        model=ModelRequest(options.model, weights, options.exact_head),
        model_dirs=options.model_dirs,
        backend=BackendChoice(options.kernels, _threads_of_a_rank(options), options.cpu_only),
        placement=placement,
        tokenizer=options.tokenizer,
        mmproj=options.mmproj,
        chat_template=options.chat_template,
        context_size=options.context_size,
        kv_bits=options.kv_bits or 16,
        speculate=options.speculate,
        draft=_plan_draft(options),
        lora=options.lora,
        prompt_cache=options.prompt_cache,
    )


def _plan_draft(options: LoadOptions) -> LoadPlan | None:
    """A draft model shares only the kernels and the KV cache's bits, and is never split among ranks."""
    if options.draft_model is None:
        return None
    return LoadPlan(
        model=ModelRequest(options.draft_model),
        model_dirs=options.model_dirs,
        backend=BackendChoice(options.kernels, options.threads, options.cpu_only),
        placement=Offload(),
        kv_bits=options.kv_bits or 16,
    )


def _threads_of_a_rank(options: LoadOptions) -> int | None:
    """Unless --threads says otherwise, the ranks on a machine share its cores."""
    local_ranks = options.rank_info.local_ranks if options.rank_info else options.tensor_parallel
    return options.threads or (max(1, default_threads() // local_ranks) if local_ranks > 1 else None)
