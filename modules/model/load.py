"""Loads a model: from a load plan to a runner and a tokenizer."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.choice import choose_backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.draft_head import find_draft_head
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.modelfile import Modelfile, read_modelfile
from halfbyte.loaders.sources.locate import ModelDirs, as_listed, find_tokenizer, locate_model
from halfbyte.loaders.task import wrong_task
from halfbyte.loaders.tokenizer.infill import infill_tokens
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.model.adapters import Adapters
from halfbyte.modules.model.context import choose_kv_bits, explain_cut, plan_capacity
from halfbyte.modules.model.draft_head import chosen_share, read_draft_head
from halfbyte.modules.model.fingerprint import fingerprint
from halfbyte.modules.model.info import ChatDefaults, HeadShares, ModelInfo
from halfbyte.modules.model.lazy_model import CheckpointModel, LazyModel, RandomModel
from halfbyte.modules.model.memory import Capacity, choose_context
from halfbyte.modules.model.offload import place_model
from halfbyte.modules.model.offload_sizes import routed_bytes
from halfbyte.modules.model.parallel.leader import ParallelRunner, RankGroup
from halfbyte.modules.model.parallel.split import split
from halfbyte.modules.model.plan import BackendChoice, LoadPlan, Offload, TensorParallel
from halfbyte.modules.model.rounding.choice import rounding_note
from halfbyte.modules.model.runner import Runner
from halfbyte.modules.model.vision.load import open_tower
from halfbyte.modules.model.vision.tower import Tower

logger = logging.getLogger(__name__)

OnLoss = Callable[[HalfbyteError], None]


@dataclass(frozen=True, slots=True)
class Model:
    runner: Runner
    tokenizer: Tokenizer
    info: ModelInfo
    adapters: Adapters
    stored: CheckpointModel
    tower: Tower | None = None  # if it takes pictures
    draft_head: HeadShares | None = None  # if the runner has the model's own

    def fingerprint(self) -> str:
        """Differs between two loads whose pages for the same tokens, pictures and adapter may differ."""
        limits = self.runner.limits
        origin = self.stored.origin(limits.max_positions) + (self.tower.origin if self.tower else "")
        return fingerprint(origin, self.runner.kernels, limits)


def exit_on_loss(error: HalfbyteError) -> None:
    logger.error("%s", error)
    os._exit(1)


def load_model(
    plan: LoadPlan,
    *,
    max_rows: int | None = None,
    sequences: int = 1,
    draft_head: bool = False,
    on_loss: OnLoss = exit_on_loss,
) -> Model:
    """Loads the model that `plan` names.

    It has KV pages for `sequences` contexts if memory allows. `max_rows` overrides the backend's step size.
    A model for one sequence is a draft or is being measured, so a context that is cut gets no warning.
    With `draft_head`, the model's own is loaded too, if it has one that can be used.
    """
    backend, request = first_backend(plan.backend), plan.model
    found = as_listed(locate_model(request.name, plan.model_dirs, request.weights), plan.model_dirs)
    if found.task != "generate":
        raise LoadError(wrong_task(request.name, found.task, "generate"))
    started = time.perf_counter()
    ranks = plan.placement.ranks if isinstance(plan.placement, TensorParallel) else 1
    model = CheckpointModel(request, found.path, ranks, found.name)
    checkpoint, rounding, quantization = model.checkpoint, model.rounding, model.quantization
    spec, name = checkpoint.spec, checkpoint.name
    tokenizer = chosen_tokenizer(checkpoint, plan.tokenizer, plan.model_dirs)
    kv_bits, steady_positions = choose_kv_bits(name, spec, plan.kv_bits), checkpoint.steady_positions
    capacity = plan_capacity(spec, plan.context_size, steady_positions, max_rows, sequences, kv_bits)
    if plan.chat_template:
        tokenizer.replace_template(plan.chat_template)
    tower = open_tower(checkpoint, tokenizer, plan.backend, plan.mmproj, found.manifest)
    note = rounding_note(checkpoint, rounding) if rounding else ""
    if rounding:
        logger.info(
            "%s has no %d-bit file, so it is quantized while loading (%s). %s",
            name,
            rounding.bits,
            rounding,
            note,
        )
    adapters = Adapters(checkpoint, ranks)
    if plan.lora:
        adapters.get(plan.lora)  # one that does not fit is refused before any weight is read
    head_bytes = _add_draft_head(model, backend, ranks) if draft_head else None
    runner = build_runner(model, plan, backend, capacity, on_loss)
    modelfile = read_modelfile(found.manifest) if found.manifest else Modelfile()
    info = ModelInfo(
        name=name,
        folder=checkpoint.source.folder,
        family=spec.family,
        format=rounding.format if rounding else checkpoint.format,
        bits=quantization.bits,
        group_size=quantization.group_size,
        file_type=quantization.file_type,
        rounding_note=note,
        kernels=runner.kernels,
        context_size=runner.limits.max_positions,
        max_context_size=spec.max_position_embeddings,
        context_note=explain_cut(model.spec, capacity, runner.limits, _memory_flags(plan)),
        vocab_size=spec.vocab_size,
        weight_bytes=runner.weight_bytes,
        sampling_defaults=checkpoint.source.sampling_defaults() | modelfile.sampling,
        chat_defaults=ChatDefaults(modelfile.system, modelfile.stop),
        chat_template=tokenizer.chat_template,
        can_infill=infill_tokens(tokenizer) is not None,
        sees=tower is not None,
        named_tokens=tokenizer.named_tokens,
    )
    seconds = time.perf_counter() - started
    logger.info(
        "Loaded %s in %.1f seconds: %s, context %d%s, kernels %s",
        name,
        seconds,
        info.summary,
        info.context_size,
        " in an 8-bit KV cache" * (runner.limits.kv_bits == 8),
        info.kernels,
    )
    if info.context_note and sequences > 1:
        logger.warning("%s", info.context_note)
    shares = head_bytes and HeadShares(*(size / runner.weight_bytes for size in head_bytes))
    return Model(runner, tokenizer, info, adapters, model, tower, shares)


def _add_draft_head(model: CheckpointModel, backend: Backend, ranks: int) -> tuple[float, float] | None:
    """Gives its HeadShares in bytes. A head is read before the model, which then loads without a bad one."""
    if not isinstance(checkpoint := model.checkpoint, NativeCheckpoint):
        return None
    try:
        if not (found := find_draft_head(checkpoint)):
            return None
        if ranks > 1:
            raise LoadError("it cannot be split for --tensor-parallel")
        head = read_draft_head(found, model.quantized)
    except LoadError as error:
        logger.warning("The draft head of %s is not used: %s", model.name, error)
        return None
    footprint, chosen = model.footprint(backend), chosen_share(head.layer.feed_forward)
    model.add_draft_head(head)
    return head.bytes_read + footprint.head, sum(routed_bytes(model, backend)) * chosen * (1 - chosen)


def _memory_flags(plan: LoadPlan) -> list[str]:
    if not isinstance(offload := plan.placement, Offload):
        return []
    return ["--gpu-memory"] * bool(offload.gpu_memory) + ["--cpu-memory"] * bool(offload.cpu_memory)


def load_shape(plan: LoadPlan, shape: str, backend: Backend, *, act_order: bool, sequences: int) -> Runner:
    """A model of a named shape with random weights, in place of the one that `plan` names."""
    model = RandomModel(replace(plan.model, name=shape, random=True, act_order=act_order))
    capacity = Capacity(choose_context(model.spec, plan.context_size), None, sequences, kv_bits=plan.kv_bits)
    return build_runner(model, plan, backend, capacity)


def build_runner(
    model: LazyModel, plan: LoadPlan, backend: Backend, capacity: Capacity, on_loss: OnLoss = exit_on_loss
) -> Runner:
    """Reads the weights onto the devices or the ranks that `plan` calls for.

    If another rank goes, `on_loss` is called from another thread. It should end the process, because a step
    that waits for that rank cannot be interrupted.
    """
    placement = plan.placement
    if isinstance(placement, Offload):
        return place_model(model, placement, plan.backend, backend, capacity)
    spec = model.decoder_spec("--tensor-parallel")
    split(spec, placement.ranks, model.input_multiple)  # refuses before any rank starts
    group = RankGroup(placement, plan.model_dirs, plan.backend, on_loss)
    try:
        return ParallelRunner(group, model, plan.backend, backend, capacity)
    except BaseException:
        group.close()
        raise


def first_backend(choice: BackendChoice) -> Backend:
    """Rank 0's backend, or that of the first of several devices."""
    return choose_backend(choice.kernels, choice.threads, choice.cpu_only)


def chosen_tokenizer(checkpoint: Checkpoint, other: str | None, model_dirs: ModelDirs) -> Tokenizer:
    if other:
        checkpoint.source.tokenizer_folder = find_tokenizer(other, model_dirs)
    tokenizer = checkpoint.source.tokenizer()
    tokens, rows = tokenizer.vocab_size, checkpoint.spec.vocab_size
    if other and not 0.9 * rows <= tokens <= rows:  # a model's vocabulary is often padded a little
        logger.warning(
            "--tokenizer has %d tokens and the model has %d; check that they belong together", tokens, rows
        )
    return tokenizer
