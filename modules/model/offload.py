"""Offload: runs a model on the devices of one machine in turn, as the flags and their memory allow."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, pages_for
from halfbyte.kernels.choice import choose_backend, device_of, gpu_backend
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import GIB
from halfbyte.kernels.ops import Op
from halfbyte.kernels.step_profile import CPU_STEPS, StepProfile, combine_profiles
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.memory import Capacity, fit_limits
from halfbyte.modules.model.placement import Stage, describe_stages, plan_stages
from halfbyte.modules.model.plan import BackendChoice, Offload
from halfbyte.modules.model.runner import Runner

logger = logging.getLogger(__name__)


class OffloadRunner:
    """The Runner for a model in stages.

    Each backend keeps its layers' weights and KV pages. Only `hidden` moves, once between two stages.
    """

    def __init__(self, model: LazyModel, stages: Sequence[tuple[Backend, range]], limits: Limits) -> None:
        self.spec = model.decoder_spec("--gpu-layers")
        self.limits = limits
        self.profile = _profile(stages)
        self.kernels = " + ".join(backend.description for backend, _ in stages)
        graph = DecoderGraph(self.spec)
        weights = model.with_head_for(stages[-1][0], model.weights())

        def ops(index: int, layers: range) -> Iterator[Op]:
            if index == 0:
                yield from graph.input_ops(weights.inputs())
            yield from graph.later_ops(weights, layers)

        self._programs = [
            backend.compile(ops(index, layers), limits) for index, (backend, layers) in enumerate(stages)
        ]
        self._hidden, self._logits = graph.hidden, graph.logits
        self.weight_bytes = sum(program.weight_bytes for program in self._programs)

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch.tokens)
        for program, following in pairwise(self._programs):
            program.run(batch)
            following.buffer(self._hidden)[:rows] = program.buffer(self._hidden)[:rows]
        last = self._programs[-1]
        last.run(batch)
        return last.buffer(self._logits)[: len(batch.output_rows)]


def place_model(
    model: LazyModel, offload: Offload, choice: BackendChoice, backend: Backend, capacity: Capacity
) -> Runner:
    """Loads a model on the devices that it fits. `backend` is the first GPU's if there is one."""
    spec, context_size = model.spec, capacity.context_size
    devices = _Devices(backend, offload, choice)
    if any(offload.gpu_layers):
        model.decoder_spec("--gpu-layers")
    footprint = model.footprint(backend)
    context_tokens = pages_for(context_size) * PAGE_TOKENS
    stages = devices.plan(model, context_tokens)
    if len(stages) > 1 and not model.divisible:  # not even the embeddings can be elsewhere
        stages = plan_stages(footprint, context_tokens * spec.kv_bytes_per_token, [])

    if devices.gpus and stages[0].gpu is None and stages[0].layers and not offload.asked_for:
        logger.warning(
            "%s does not fit the GPU with a context of %d, so %s of it runs on the CPU, which is slower",
            model.name,
            context_size,
            "part" if len(stages) > 1 else "all",
        )
    if offload.asked_for and not model.divisible:
        logger.info("%s runs through transformers, and so stays whole on one device", model.name)
    elif offload.asked_for or len(stages) > 1:
        for line in describe_stages(stages):
            logger.info("%s", line)

    # Each device's spare memory, as if all layers' keys and values were to go there.
    spares = [
        devices.spare_bytes(stage, model) * len(footprint.layers) // max(1, len(stage.layers))
        for stage in stages
    ]
    spare = min(spare for spare, stage in zip(spares, stages, strict=True) if stage.layers)
    placed = [(devices.backend(stage), stage.layers) for stage in stages]
    limits = fit_limits(spec, capacity, _profile(placed) if model.divisible else CPU_STEPS, spare)
    if len(placed) == 1:
        return model.runner(placed[0][0], limits)
    return OffloadRunner(model, placed, limits)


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

    def plan(self, model: LazyModel, context_tokens: int) -> list[Stage]:
        offload, first = self._offload, self._cpu or self.gpus[0]
        footprint = model.footprint(first)
        kv_bytes = context_tokens * model.spec.kv_bytes_per_token // len(footprint.layers)
        if not self.gpus:
            return plan_stages(footprint, kv_bytes, [])
        layers, present = offload.gpu_layers, max(1, torch.cuda.device_count())
        named = len(layers) if len(layers) > 1 else len(offload.gpu_memory)
        if named > present:
            raise LoadError(
                f"--gpu-memory or --gpu-layers has {named} values, but there are {present} GPU(s)"
            )
        for index in range(1, named):
            self.gpus.append(gpu_backend(f"cuda:{index}", self._choice.kernels == "cuda"))
        for index in range(len(self.gpus), named or present):
            so_far = plan_stages(footprint, kv_bytes, self._gpu_bytes())
            placed = sum(len(stage.layers) for stage in so_far if stage.gpu is not None)
            if placed >= min([*layers, len(footprint.layers)]):
                break
            try:
                self.gpus.append(gpu_backend(f"cuda:{index}", self._choice.kernels == "cuda"))
            except BackendError as error:
                logger.warning("GPU %d and any after it stay unused: %s", index, error)
                break
        return plan_stages(footprint, kv_bytes, self._gpu_bytes(), layers)

    def backend(self, stage: Stage) -> Backend:
        if stage.gpu is not None:
            return self.gpus[stage.gpu]
        self._cpu = self._cpu or choose_backend("auto", self._choice.threads, cpu_only=True)
        return self._cpu

    def spare_bytes(self, stage: Stage, model: LazyModel) -> int:
        """What the stage's weights leave for KV pages."""
        if stage.gpu is not None:
            return self._gpu_bytes()[stage.gpu] - stage.weight_bytes
        free, allowed = self.backend(stage).free_bytes(), self._offload.cpu_memory
        capped = allowed is not None and allowed < free
        free = min(free, allowed or free)
        if stage.weight_bytes > free:
            way_out = "allowed; raise --cpu-memory" if capped else "free; close other programs"
            other = "choose a smaller model" if model.quantized else "add --gptq-bits 4"
            raise LoadError(
                f"{model.name} needs {stage.weight_bytes / GIB:.2f} GiB of memory, "
                f"but {free / GIB:.2f} GiB is {way_out} or {other}"
            )
        return free - stage.weight_bytes

    def _gpu_bytes(self) -> list[int]:
        free, allowed = [gpu.free_bytes() for gpu in self.gpus], self._offload.gpu_memory
        return list(map(min, free, allowed)) if allowed else free
