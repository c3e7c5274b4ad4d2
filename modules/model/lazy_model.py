"""A model that is known and checked but not yet read, so that it can still be placed on any devices."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.rtn import RoundedWeights, fitting_group_size
from halfbyte.loaders.sources.fastertransformer import ExportStore
from halfbyte.loaders.sources.locate import find_model
from halfbyte.loaders.spec import DecoderSpec, ModelShape, WeightSource
from halfbyte.modules.model.graph import Decoder
from halfbyte.modules.model.head import RoundedHead
from halfbyte.modules.model.memory import Footprint, stored_footprint
from halfbyte.modules.model.options import LoadOptions

logger = logging.getLogger(__name__)

# The options that say what is loaded, as opposed to where it lies and what runs it.
RECIPE_OPTIONS = (
    "model",
    "bits",
    "family",
    "group_size",
    "exact_head",
    "kernels",
    "cpu_only",
    "tensor_parallel",
)


class LazyModel(ABC):
    options: LoadOptions
    name: str
    spec: ModelShape
    quantized: bool

    @abstractmethod
    def footprint(self, backend: Backend) -> Footprint:
        """With the head as `backend` would hold it."""

    @abstractmethod
    def weights(self, rank: int = 0, ranks: int = 1) -> WeightSource:
        """Whole matrices, in which the other ranks' shares may be left as zeros."""

    @property
    def recipe(self) -> dict[str, Any]:
        """JSON from which another rank makes the same blueprint."""
        return {"options": {name: getattr(self.options, name) for name in RECIPE_OPTIONS}}

    @property
    def identity(self) -> str:
        """Differs between models of different sizes or formats, and not between machines."""
        return self.name

    @property
    def divisible(self) -> bool:
        return isinstance(self.spec, DecoderSpec)

    def decoder_spec(self, flag: str) -> DecoderSpec:
        """For a `flag` that divides the model."""
        if not isinstance(self.spec, DecoderSpec):
            raise LoadError(
                f"{self.name} is a {self.spec.family} model, which runs through transformers on one device; "
                f"drop {flag}"
            )
        return self.spec

    def rounds_head(self, backend: Backend) -> bool:
        return self.quantized and not self.options.exact_head and backend.name != "reference"

    def with_head_for(self, backend: Backend, weights: WeightSource) -> WeightSource:
        return RoundedHead(weights) if self.rounds_head(backend) else weights

    def decoder(self, backend: Backend, limits: Limits) -> Decoder:
        """The whole model on one device."""
        assert isinstance(self.spec, DecoderSpec)
        return Decoder(self.spec, self.with_head_for(backend, self.weights()), backend, limits)


class CheckpointModel(LazyModel):
    def __init__(self, path: Path, options: LoadOptions) -> None:
        self.options = options
        self.checkpoint = checkpoint = open_checkpoint(
            path,
            bits=options.bits,
            group_size=options.group_size,
            family=options.family,
            ranks=options.tensor_parallel,
        )
        self.name, self.spec = checkpoint.name, checkpoint.spec
        self.rounding: Quantization | None = None  # how a float model is to be quantized, if it is
        if options.bits and checkpoint.quantization.format == "float":
            widths = (linear.in_features for linear in checkpoint.block_linears())
            self.rounding = Quantization(
                "rtn", options.bits, options.group_size or fitting_group_size(widths)
            )
        self.quantization = self.rounding or checkpoint.quantization
        self.quantized = self.quantization.format != "float"

    @classmethod
    def find(cls, options: LoadOptions) -> Self:
        return cls(locate(options), options)

    @property
    def identity(self) -> str:
        spec = self.spec
        return f"{spec.family} {spec.vocab_size} {self.quantization} {self.checkpoint.store.file_bytes}"

    def footprint(self, backend: Backend) -> Footprint:
        return stored_footprint(self.checkpoint, self.rounding, self.rounds_head(backend))

    def weights(self, rank: int = 0, ranks: int = 1) -> WeightSource:
        checkpoint, rounding = self.checkpoint, self.rounding
        assert isinstance(checkpoint, NativeCheckpoint)
        if isinstance(checkpoint.store, ExportStore) and checkpoint.store.shape.ranks == ranks:
            checkpoint.store.only_rank = rank
        if rounding and rounding.group_size:
            return RoundedWeights(checkpoint, rounding.bits, rounding.group_size)
        return checkpoint

    def decoder(self, backend: Backend, limits: Limits) -> Decoder:
        if self.divisible:
            return super().decoder(backend, limits)

        from halfbyte.loaders.checkpoints.transformers_path.checkpoint import (
            TransformersCheckpoint,  # these import transformers
        )
        from halfbyte.modules.model.transformers_path.runner import TransformersRunner

        assert isinstance(self.checkpoint, TransformersCheckpoint)
        logger.info(
            "halfbyte has no %s family, so the model runs through transformers with halfbyte's linears "
            "swapped in, which is slower",
            self.spec.family,
        )
        return TransformersRunner(self.checkpoint, backend, limits, self.rounding, self.rounds_head(backend))


def locate(options: LoadOptions) -> Path:
    """It downloads a Hub model that is not here yet."""
    return find_model(options.model, options.model_dir, bits=options.bits, group_size=options.group_size)
