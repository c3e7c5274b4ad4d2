"""An embedder or a reranker that is known and checked but not yet read."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.loaders.checkpoints.encoder import EncoderCheckpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.spec import InputWeights, LayerWeights, OutputWeights, WeightReader
from halfbyte.modules.model.embedding.encoder import EncoderRunner, is_widened
from halfbyte.modules.model.lazy_model import CheckpointModel
from halfbyte.modules.model.memory import Footprint
from halfbyte.modules.model.plan import ModelRequest
from halfbyte.modules.model.rounding.readers import RoundedModel
from halfbyte.modules.model.runner import Runner


class StatesModel(CheckpointModel):
    """Its runners give final hidden states in place of logits."""

    checkpoint: EncoderCheckpoint | NativeCheckpoint

    def __init__(self, request: ModelRequest, path: Path, name: str | None) -> None:
        super().__init__(request, path, 1, name)
        checkpoint = self.checkpoint
        if isinstance(checkpoint, EncoderCheckpoint):
            return
        if (
            not isinstance(checkpoint, NativeCheckpoint)
            or checkpoint.spec.cache.state_bytes
            or checkpoint.spec.word_embed_proj_dim
            or not checkpoint.layout.final_norm
        ):
            raise LoadError(
                f"{self.name} is a {checkpoint.source.config.get('model_type')} model of a kind that "
                "halfbyte does not embed or rerank with; it runs BERT, RoBERTa, XLM-R and Qwen3 models"
            )
        self.spec = replace(checkpoint.spec, headless=True)

    def rounds_head(self, backend: Backend) -> bool:
        return False

    def footprint(self, backend: Backend) -> Footprint:
        footprint = replace(super().footprint(backend), head=0, shared=0)
        if isinstance(self.checkpoint, EncoderCheckpoint) and is_widened(self.checkpoint, backend):
            return replace(footprint, layers=tuple(2 * size for size in footprint.layers))
        return footprint

    def weights(self, rank: int = 0, ranks: int = 1) -> WeightReader:
        assert isinstance(self.checkpoint, NativeCheckpoint)
        weights, rounding = _Headless(self.checkpoint), self.rounding
        return RoundedModel(self.checkpoint, weights, rounding) if rounding else weights

    def runner(self, backend: Backend, limits: Limits) -> Runner:
        if isinstance(self.checkpoint, EncoderCheckpoint):
            return EncoderRunner(self.checkpoint, self.rounding, backend, limits)
        return super().runner(backend, limits)


@dataclass(frozen=True, slots=True)
class _Headless:
    """A WeightReader that leaves the head unread."""

    checkpoint: NativeCheckpoint

    def inputs(self) -> InputWeights:
        return self.checkpoint.inputs()

    def layer(self, index: int) -> LayerWeights:
        return self.checkpoint.layer(index)

    def outputs(self) -> OutputWeights:
        return self.checkpoint.outputs(torch.empty(0, self.checkpoint.spec.hidden_size))
