"""What each layer of a lazy model weighs, in the terms that placement needs."""

from dataclasses import replace

from halfbyte.kernels.backend import Backend, is_narrow
from halfbyte.loaders.blocks import MixtureOfExperts
from halfbyte.loaders.blocks.experts import EXPERT_PARTS
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.spec import DecoderSpec, LayerSpec
from halfbyte.modules.model.lazy_model import CheckpointModel, LazyModel
from halfbyte.modules.model.memory import Footprint, linear_bytes, rounded_bytes


def footprint_of(model: LazyModel, backend: Backend) -> Footprint:
    """With the experts that transformers' checkpoints hold stacked, which rounding shrinks as well."""
    footprint = model.footprint(backend)
    if not isinstance(model, CheckpointModel) or not (rounding := model.rounding):
        return footprint
    stacked = getattr(model.checkpoint, "stacked_modules", {}).values()
    floats = sum(2 * one.out_features * one.in_features for one in stacked)
    rounded = sum(rounded_bytes(one, rounding, is_narrow(backend)) for one in stacked)
    return replace(footprint, inputs=footprint.inputs - floats + rounded)


def layer_caches(model: LazyModel) -> list[CacheShape]:
    """For each of the footprint's layers. A model that cannot be divided counts as one."""
    if not isinstance(model.spec, DecoderSpec):
        return [model.spec.cache]
    *earlier, last = (sum((block.cache for block in layer), CacheShape()) for layer in model.spec.layers)
    return [*earlier, last + model.spec.draft_cache]


def routed_bytes(model: LazyModel, backend: Backend) -> list[int]:
    """The part of each layer of the footprint in `backend` that is routed experts."""
    spec = model.spec
    if not isinstance(spec, DecoderSpec):
        return [0]
    if not isinstance(model, CheckpointModel):  # all of its weights have the same form
        shares = (_routed_share(layer, spec.hidden_size) for layer in spec.layers)
        return [
            int(size * share) for size, share in zip(model.footprint(backend).layers, shares, strict=True)
        ]
    checkpoint = model.checkpoint
    assert isinstance(checkpoint, NativeCheckpoint)
    sizes = linear_bytes(checkpoint, model.rounding, False, is_narrow(backend))
    return [
        sum(
            sizes[matrix.linear]
            for block in layer
            if isinstance(block, MixtureOfExperts)
            for matrix in checkpoint.matrices(index, block)
            if next(iter(matrix.outputs)).startswith(EXPERT_PARTS)
        )
        for index, layer in enumerate(spec.layers)
    ]


def _routed_share(layer: LayerSpec, hidden_size: int) -> float:
    shapes = [shape for block in layer for shape in block.linear_shapes(hidden_size).items()]
    routed = sum(outputs * inputs for role, (outputs, inputs) in shapes if role.startswith(EXPERT_PARTS))
    return routed / sum(outputs * inputs for _, (outputs, inputs) in shapes)
