"""A lazy model: one that is known and checked but not yet read, so it can still be placed on any devices."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from halfbyte.kernels.backend import Backend, Limits, is_narrow
from halfbyte.kernels.weight import TABLE_INPUTS
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.checkpoints.tied import TiedWeights
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.random_weights import RandomWeights, shape_spec
from halfbyte.loaders.sources.locate import ModelDirs, find_model
from halfbyte.loaders.spec import DecoderSpec, ModelShape, WeightReader
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.draft_head import DraftHead, DraftingGraph
from halfbyte.modules.model.fingerprint import file_stamps
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.head import HEAD_BITS, RoundedHead
from halfbyte.modules.model.memory import Footprint, checkpoint_footprint, matrix_bytes
from halfbyte.modules.model.plan import ModelRequest
from halfbyte.modules.model.rounding.choice import choose_rounding
from halfbyte.modules.model.rounding.readers import RoundedModel
from halfbyte.modules.model.runner import Runner

logger = logging.getLogger(__name__)


class LazyModel(ABC):
    def __init__(self, request: ModelRequest, name: str, spec: ModelShape, quantized: bool) -> None:
        self.request = request
        self.name = name
        self.spec = spec
        self.quantized = quantized

    @abstractmethod
    def footprint(self, backend: Backend) -> Footprint:
        """The memory that its weights would take in `backend`."""

    @abstractmethod
    def weights(self, rank: int = 0, ranks: int = 1) -> WeightReader:
        """Whole matrices, in which the other ranks' shards may be left as zeros."""

    @property
    def identity(self) -> str:
        """A text that differs between models of different sizes or formats, and not between machines."""
        return self.name

    def origin(self, context_size: int) -> str:
        """A text that differs whenever the weights or the ops do, on this machine."""
        spec = self.spec.for_context(context_size) if isinstance(self.spec, DecoderSpec) else self.spec
        return repr((replace(self.request, name=""), spec))

    @property
    def divisible(self) -> bool:
        return isinstance(self.spec, DecoderSpec)

    @property
    def input_multiple(self) -> int:
        """Its matrices' inputs can be cut only at multiples of this."""
        return 1

    def decoder_spec(self, flag: str) -> DecoderSpec:
        """The spec, for a `flag` that divides the model. A model that has none refuses that flag."""
        if not isinstance(self.spec, DecoderSpec):
            raise LoadError(
                f"{self.name} is a {self.spec.family} model, which runs through transformers on one device; "
                f"drop {flag}"
            )
        return self.spec

    def rounds_head(self, backend: Backend) -> bool:
        return self.quantized and not self.request.exact_head and backend.name != "reference"

    def with_head_for(self, backend: Backend, weights: WeightReader) -> WeightReader:
        return RoundedHead(weights) if self.rounds_head(backend) else weights

    def graph(self, context_size: int) -> DecoderGraph:
        assert isinstance(self.spec, DecoderSpec)
        return DecoderGraph(self.spec.for_context(context_size))

    def runner(self, backend: Backend, limits: Limits) -> Runner:
        """The whole model on one device."""
        weights = self.with_head_for(backend, self.weights())
        return DeviceRunner(self.graph(limits.max_positions), weights, backend, limits)


class CheckpointModel(LazyModel):
    """A model in files. `path` and `name` are those that `locate_model` gives."""

    def __init__(self, request: ModelRequest, path: Path, ranks: int = 1, name: str | None = None) -> None:
        choice = request.weights
        self.checkpoint = checkpoint = open_checkpoint(path, choice, ranks=ranks)
        checkpoint.name = name or checkpoint.name
        self._draft_head: DraftHead | None = None  # until a graph has it
        self._draft_bytes = {False: 0, True: 0}  # by `is_narrow`
        self._stamps = file_stamps(checkpoint.store.files)
        stored = checkpoint.quantization
        self.rounding = choose_rounding(checkpoint, choice, ranks)  # of the layers' float linears
        if self.rounding and stored.format == "mxfp4":
            logger.info("The experts stay MXFP4, and the layers' other linears become %s", self.rounding)
        self.quantization = self.rounding if self.rounding and stored.format == "float" else stored
        super().__init__(request, checkpoint.name, checkpoint.spec, self.quantization.format != "float")

    @property
    def identity(self) -> str:
        spec, quantization = self.spec, self.rounding or self.quantization
        return f"{spec.family} {spec.vocab_size} {quantization} {self.checkpoint.store.file_bytes}"

    def origin(self, context_size: int) -> str:
        """A file may have been replaced while it was read, so its stamps from before that count too."""
        source = self.checkpoint.source
        settings = source.config.values, source.quantize_config.raw.values, self.rounding
        stamps = self._stamps, file_stamps(self.checkpoint.store.files)
        return repr((super().origin(context_size), settings, stamps))

    @property
    def input_multiple(self) -> int:
        has_tables = any(found.scale_bits is not None for found in self.checkpoint.linears.values())
        return TABLE_INPUTS if has_tables or (self.rounding and self.rounding.table) else 1

    def rounds_head(self, backend: Backend) -> bool:
        as_stored = self.checkpoint.store.keeps_types and not self.rounding
        return super().rounds_head(backend) and not as_stored

    def footprint(self, backend: Backend) -> Footprint:
        narrow = is_narrow(backend)
        footprint = checkpoint_footprint(self.checkpoint, self.rounding, self.rounds_head(backend), narrow)
        return replace(footprint, head=footprint.head + self._draft_bytes[narrow])

    def add_draft_head(self, head: DraftHead) -> None:
        """It is placed with the output head, and loaded with the one runner that is then made."""
        assert isinstance(self.spec, DecoderSpec)
        self.spec = replace(self.spec, draft_layer=head.layer)
        self._draft_head = head
        self._draft_bytes = {narrow: head.held_bytes(narrow) for narrow in (False, True)}

    def graph(self, context_size: int) -> DecoderGraph:
        graph, head, self._draft_head = super().graph(context_size), self._draft_head, None
        assert bool(head) == bool(graph.spec.draft_layer)
        return DraftingGraph(graph.spec, head) if head else graph

    def weights(self, rank: int = 0, ranks: int = 1) -> WeightReader:
        checkpoint, rounding = self.checkpoint, self.rounding
        assert isinstance(checkpoint, NativeCheckpoint)
        checkpoint.source.restrict_to_rank(rank, ranks)
        if rounding:
            return RoundedModel(checkpoint, checkpoint, rounding)
        return TiedWeights(checkpoint) if checkpoint.shares_table else checkpoint

    def runner(self, backend: Backend, limits: Limits) -> Runner:
        if self.divisible:
            return super().runner(backend, limits)
        # These import transformers, which takes seconds.
        from halfbyte.loaders.checkpoints.transformers_path.checkpoint import TransformersCheckpoint
        from halfbyte.modules.model.transformers_path.runner import TransformersRunner

        assert isinstance(self.checkpoint, TransformersCheckpoint)
        logger.warning(
            "This %s model runs through transformers with halfbyte's linears swapped in, "
            "which is many times slower than halfbyte's own families",
            self.spec.family,
        )
        return TransformersRunner(self.checkpoint, backend, limits, self.rounding, self.rounds_head(backend))


class RandomModel(LazyModel):
    """A named shape with random weights: 4 bits in groups of 128, unless the request says otherwise."""

    def __init__(self, request: ModelRequest) -> None:
        name, choice, spec = request.name, request.weights, shape_spec(request.name)
        if choice.family is not None and choice.family.lower() != spec.family:
            raise LoadError(f"{name} is a {spec.family} shape, not {choice.family}; drop --gptq-model-type")
        bits = 4 if choice.bits is None else choice.bits or 16
        if bits == 16 and (request.act_order or choice.group_size):
            raise LoadError("unquantized weights have no groups; drop --groupsize and --act-order")
        super().__init__(request, name, spec, quantized=bits < 16)
        self._weights = RandomWeights(spec, bits, choice.group_size or 128, request.act_order)

    def footprint(self, backend: Backend) -> Footprint:
        weights, spec = self._weights, self._weights.spec
        table, layers = spec.vocab_size * spec.hidden_size, len(spec.layers)
        group_size, narrow = weights.group_size if self.quantized else None, is_narrow(backend)
        return Footprint(
            inputs=2 * table,
            layers=(matrix_bytes(spec.layer_parameters // layers, weights.bits, group_size, narrow),)
            * layers,
            head=matrix_bytes(table, HEAD_BITS, 128, narrow) if self.rounds_head(backend) else 2 * table,
        )

    def weights(self, rank: int = 0, ranks: int = 1) -> WeightReader:
        return self._weights


def open_model(request: ModelRequest, model_dirs: ModelDirs, ranks: int = 1) -> LazyModel:
    """The model that a request names. One on the Hub is downloaded if it is not here yet."""
    if request.random:
        return RandomModel(request)
    return CheckpointModel(request, find_model(request.name, model_dirs, request.weights), ranks)
