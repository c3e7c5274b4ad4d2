"""Offload: runs a model on the devices of one machine in turn, as the flags and their memory allow."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.choice import choose_backend, device_of, gpu_backend
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import GIB
from halfbyte.kernels.ops import Op
from halfbyte.kernels.step_profile import CPU_STEPS, StepProfile, combine_profiles
from halfbyte.kernels.transfer import JoinedTransfer
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.model.cache_size import cache_bytes
from halfbyte.modules.model.context import Memory, fit_context
from halfbyte.modules.model.cpu_experts import CpuExpertsBackend
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.memory import Capacity, least_limits
from halfbyte.modules.model.offload_sizes import footprint_of, layer_caches, routed_bytes
from halfbyte.modules.model.placement import Stage, describe_stages, plan_stages, with_cpu_sizes
from halfbyte.modules.model.plan import BackendChoice, Offload
from halfbyte.modules.model.runner import Runner

logger = logging.getLogger(__name__)


class OffloadRunner:
    """The Runner for a model in stages.

    Each backend keeps its layers' weights and cache. Only the graph's `carried` move, once between stages.
    """

    def __init__(self, model: LazyModel, stages: Sequence[tuple[Backend, range]], limits: Limits) -> None:
        model.decoder_spec("--gpu-layers")
        graph = model.graph(limits.max_positions)
        self.spec = graph.spec
        self.limits = limits
        self.profile = _profile(stages)
        self.kernels = " + ".join(backend.description for backend, _ in stages)
        weights = model.with_head_for(stages[-1][0], model.weights())

        def ops(index: int, layers: range) -> Iterator[Op]:
            if index == 0:
                yield from graph.input_ops(weights.inputs())
            yield from graph.later_ops(weights, layers)

        self._programs = [
            backend.compile(ops(index, layers), limits) for index, (backend, layers) in enumerate(stages)
        ]
        self._carried, self._logits = graph.carried, graph.logits
        self.weight_bytes = sum(program.weight_bytes for program in self._programs)

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch.tokens)
        for program, following in pairwise(self._programs):
            program.run(batch)
            for buffer in self._carried:
                following.buffer(buffer)[:rows] = program.buffer(buffer)[:rows]
        last = self._programs[-1]
        last.run(batch)
        return last.buffer(self._logits)[: len(batch.output_rows)]

    def transfer(self) -> JoinedTransfer:
        return JoinedTransfer([program.transfer() for program in self._programs])


def place_model(
    model: LazyModel, offload: Offload, choice: BackendChoice, backend: Backend, capacity: Capacity
) -> Runner:
    """Loads a model on the devices that it fits. `backend` is the first GPU's if there is one."""
    devices = _Devices(backend, offload, choice)
    if any(offload.gpu_layers):
        model.decoder_spec("--gpu-layers")
    spec, footprint, caches = model.spec, footprint_of(model, backend), layer_caches(model)
    routed = routed_bytes(model, backend)
    cpu_moe = offload.cpu_moe and _suits_cpu_moe(model, bool(devices.gpus), any(routed))
    # A window's pages grow with the rows of a step, which are fewer if the CPU has a part in it.
    profile = backend.profile if model.divisible and not cpu_moe else CPU_STEPS
    least = least_limits(spec.cache, capacity, profile)
    groups = spec.layer_groups if isinstance(spec, DecoderSpec) else [range(1)]
    plan = partial(
        plan_stages,
        footprint,
        [cache_bytes(cache, least) for cache in caches],
        cpu_experts=routed if cpu_moe else (),
        cuts=[group.start for group in groups],
    )
    advice = "; --cpu-moe would keep only its experts off the GPU" if any(routed) and not cpu_moe else ""
    stages = devices.plan(plan, len(caches), advice)
    if len(stages) > 1 and not model.divisible:  # not even the embeddings can be elsewhere
        stages = plan([])
    if devices.gpus and any(stage.gpu is None or stage.cpu_expert_bytes for stage in stages):
        cpu = devices.cpu_backend()
        stages = with_cpu_sizes(stages, footprint_of(model, cpu), routed_bytes(model, cpu))

    if devices.gpus:
        _report_moved_cuts(model.name, offload.gpu_layers, groups)
    if devices.gpus and stages[0].gpu is None and stages[0].layers and not offload.asked_for:
        logger.warning(
            "%s does not fit the GPU with a context of %d, so %s of it runs on the CPU, which is slower%s",
            model.name,
            capacity.context_size,
            "part" if len(stages) > 1 else "all",
            advice,
        )
    if offload.asked_for and not model.divisible:
        logger.info("%s runs through transformers, and so stays whole on one device", model.name)
    elif offload.asked_for or len(stages) > 1:
        for line in describe_stages(stages):
            logger.info("%s", line)
        if (capacity.own_context or 0) > capacity.context_size:
            logger.info("That KV cache is for %d tokens; more take what is left", capacity.context_size)

    memories = devices.memories(stages, caches, model)
    placed = [(devices.backend(stage), stage.layers) for stage in stages]
    profile = _profile(placed) if model.divisible else CPU_STEPS
    limits = fit_context(spec, capacity, profile, memories)
    if len(placed) == 1:
        return model.runner(placed[0][0], limits)
    return OffloadRunner(model, placed, limits)


def _suits_cpu_moe(model: LazyModel, has_gpu: bool, has_experts: bool) -> bool:
    """If not, it warns: any model may load under the same flags."""
    if not has_gpu:
        reason = "no GPU is in use, so everything runs on the CPU"
    elif not model.divisible:
        reason = f"{model.name} runs through transformers, on one device"
    elif not has_experts:
        reason = f"{model.name} has no routed experts"
    else:
        return True
    logger.warning("--cpu-moe has no effect: %s", reason)
    return False


def _report_moved_cuts(name: str, gpu_layers: Sequence[int], groups: Sequence[range]) -> None:
    count = groups[-1].stop
    for total in gpu_layers:
        for group in groups:
            if count - total in group[1:]:
                logger.warning(
                    "Layers %d-%d of %s share keys and values, and so one device: "
                    "--gpu-layers %d counts as %d, and %d would take them all",
                    *(group.start, group.stop - 1, name, total, count - group.stop, count - group.start),
                )


def _profile(stages: Sequence[tuple[Backend, range]]) -> StepProfile:
    working = [backend.profile for backend, layers in stages if layers]
    return combine_profiles(working, stages[-1][0].profile.logits_on_gpu)


class _Devices:
    """The machine's backends, each opened only once it is needed: a GPU costs memory and a self-check."""

    def __init__(self, first: Backend, offload: Offload, choice: BackendChoice) -> None:
        self._offload, self._choice = offload, choice
        self.gpus = [first] if first.name == "cuda" or device_of(first).type == "cuda" else []
        self._cpu = None if self.gpus else first
        if not self.gpus and (any(offload.gpu_layers) or any(offload.gpu_memory)):
            logger.warning("There is no GPU to put layers on, so all of them run on the CPU")

    def plan(self, plan: Callable[..., list[Stage]], count: int, advice: str) -> list[Stage]:
        """`plan` is `plan_stages` for a model of `count` layers, and `advice` ends its refusal."""
        offload = self._offload
        if not self.gpus:
            return plan([])
        layers, present = offload.gpu_layers, max(1, torch.cuda.device_count())
        named = len(layers) if len(layers) > 1 else len(offload.gpu_memory)
        if named > present:
            raise LoadError(
                f"--gpu-memory or --gpu-layers has {named} values, but there are {present} GPU(s)"
            )
        for index in range(1, named):
            self.gpus.append(gpu_backend(f"cuda:{index}", self._choice.kernels == "cuda"))
        for index in range(len(self.gpus), named or present):
            so_far = plan(self._gpu_bytes())
            placed = sum(len(stage.layers) for stage in so_far if stage.gpu is not None)
            if placed >= min([*layers, count]):
                break
            try:
                self.gpus.append(gpu_backend(f"cuda:{index}", self._choice.kernels == "cuda"))
            except BackendError as error:
                logger.warning("GPU %d and any after it stay unused: %s", index, error)
                break
        try:
            return plan(self._gpu_bytes(), layers)
        except LoadError as error:
            raise LoadError(f"{error}{advice}") from None

    def backend(self, stage: Stage) -> Backend:
        if stage.gpu is None:
            return self.cpu_backend()
        gpu = self.gpus[stage.gpu]
        return CpuExpertsBackend(gpu, self.cpu_backend()) if stage.cpu_expert_bytes else gpu

    def memories(
        self, stages: Sequence[Stage], caches: Sequence[CacheShape], model: LazyModel
    ) -> list[Memory]:
        """What the weights leave for each stage's cache. Raises LoadError if those on the CPU do not fit."""
        on_cpu = sum(stage.weight_bytes if stage.gpu is None else stage.cpu_expert_bytes for stage in stages)
        if on_cpu:
            self._require_cpu_memory(on_cpu, model)

        def memory(stage: Stage) -> Memory:
            if stage.gpu is None:
                backend, weight_bytes, allowed = self.cpu_backend(), on_cpu, self._offload.cpu_memory or None
            else:
                backend, weight_bytes = self.gpus[stage.gpu], stage.weight_bytes
                allowed = self._offload.gpu_memory[stage.gpu] if self._offload.gpu_memory else None
            return Memory(
                sum((caches[index] for index in stage.layers), CacheShape()),
                backend.free_bytes() - weight_bytes,
                weight_bytes,
                on_gpu=stage.gpu is not None,
                allowed_bytes=None if allowed is None else allowed - weight_bytes,
                is_plain_torch=backend.name == "reference" or not model.divisible,
                device=device_of(backend),
            )

        return list(map(memory, stages))

    def cpu_backend(self) -> Backend:
        self._cpu = self._cpu or choose_backend("auto", self._choice.threads, cpu_only=True)
        return self._cpu

    def _require_cpu_memory(self, weight_bytes: int, model: LazyModel) -> None:
        free, allowed = self.cpu_backend().free_bytes(), self._offload.cpu_memory
        capped = allowed is not None and allowed < free
        free = min(free, allowed or free)
        if weight_bytes > free:
            way_out = "allowed; raise --cpu-memory" if capped else "free; close other programs"
            other = "choose a smaller model" if model.quantized else "add --gptq-bits 4"
            raise LoadError(
                f"{model.name} needs {weight_bytes / GIB:.2f} GiB of memory, "
                f"but {free / GIB:.2f} GiB is {way_out} or {other}"
            )

    def _gpu_bytes(self) -> list[int]:
        free, allowed = [gpu.free_bytes() for gpu in self.gpus], self._offload.gpu_memory
        return list(map(min, free, allowed)) if allowed else free
