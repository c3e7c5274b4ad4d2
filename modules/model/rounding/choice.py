"""Chooses how a checkpoint's float linears are rounded while it loads, and says what that costs."""

import logging
import math
from collections.abc import Mapping

from halfbyte.kernels.weight import TABLE_INPUTS
from halfbyte.loaders.blocks import DeltaNet, SelfAttention
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint, Quantization
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.rtn import fitting_group_size
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.spec import DecoderSpec, LayerSpec
from halfbyte.loaders.table_rounding import GROUP_SIZE

logger = logging.getLogger(__name__)

MOST_TABLE_BITS = 4  # 8 bits lose too little to need one
# Attention loses the most for its size, and its values most of all. A layer takes the first of these that
# adds at most MOST_EXTRA_BITS a weight to it. Neighbours with equal bits stay one product.
EXTRA_BITS: tuple[Mapping[str, int], ...] = (
    {"key": 2, "value": 2, "output": 1},
    {"key": 2, "value": 2},
    {"query": 1, "key": 1, "value": 1},
    {"key": 1, "value": 1},
)
MOST_EXTRA_BITS = 0.25
# By bits, and by whether there is a table. docs/models.md has the measurements.
COSTS = {
    (4, True): "adds about a tenth to a small model's perplexity",
    (4, False): "can add a quarter or more to a small model's perplexity",
    (3, True): "adds about 40% to a small model's perplexity",
    (3, False): "can more than double a small model's perplexity",
    (2, True): "ruins a small model",
    (2, False): "ruins a small model",
}


def choose_rounding(checkpoint: Checkpoint, choice: WeightChoice, ranks: int) -> Quantization | None:
    """None if nothing is to be rounded. A group size that the user gave means zero-points, as in GPTQ."""
    if not choice.bits or checkpoint.quantization.format not in ("float", "mxfp4"):  # MXFP4 is experts alone
        return None
    floats = (one for one in checkpoint.block_linears() if checkpoint.linears[one].group_size is None)
    widths = {linear.in_features for linear in floats}
    if not choice.group_size and choice.bits <= MOST_TABLE_BITS:
        if not (obstacle := _table_obstacle(checkpoint, widths, ranks)):
            return Quantization("rtn", choice.bits, GROUP_SIZE, table=True)
        logger.info("%s is rounded to even steps, which loses more, since %s", checkpoint.name, obstacle)
    return Quantization("rtn", choice.bits, choice.group_size or fitting_group_size(widths))


def gets_table(rounding: Quantization, inputs: int) -> bool:
    """A matrix that a table does not suit gets zero-points, with a short last group."""
    return rounding.table and inputs % TABLE_INPUTS == 0


def extra_bits(layer: LayerSpec, hidden_size: int) -> Mapping[str, int]:
    """What the mixer's linears get beyond a table's bits, by role."""
    if not isinstance(layer.mixer, SelfAttention):
        return {}
    weights = sum(math.prod(shape) for block in layer for shape in block.linear_shapes(hidden_size).values())
    shapes = layer.mixer.linear_shapes(hidden_size)
    for extra in EXTRA_BITS:
        added = sum(math.prod(shape) * extra.get(role, 0) for role, shape in shapes.items())
        if added <= MOST_EXTRA_BITS * weights:
            return extra
    return {}


def rounding_note(checkpoint: Checkpoint, rounding: Quantization) -> str:
    """What the user is told: the cost, and the better way if the model has one."""
    subject = f"Rounding to {rounding.bits} bits while loading"
    if checkpoint.quantization.format != "float":
        return f"{subject} leaves the experts as they are"
    is_native = isinstance(checkpoint, NativeCheckpoint)  # any other has no probe, and no extra bits
    if (cost := COSTS.get((rounding.bits, rounding.table and is_native))) is None:
        return f"{subject} costs next to nothing"
    advice = "; `halfbyte quantize --no-sym --target-bits N` takes longer, and loses less for the size"
    return f"{subject} {cost}" + is_native * advice


def _table_obstacle(checkpoint: Checkpoint, widths: set[int], ranks: int) -> str | None:
    if all(width % TABLE_INPUTS for width in widths):
        return f"its widths are not multiples of {TABLE_INPUTS}"
    if checkpoint.format == "fastertransformer":
        return "a rank reads only its own part of a FasterTransformer export"
    if ranks > 1 and isinstance(spec := checkpoint.spec, DecoderSpec):
        heads = [block.head_dim for block in spec.blocks if isinstance(block, SelfAttention)]
        heads += [block.value_dim for block in spec.blocks if isinstance(block, DeltaNet)]
        if any(width % TABLE_INPUTS for width in heads) or min(widths) < ranks * TABLE_INPUTS:
            return f"{ranks} ranks may cut it inside a group of {TABLE_INPUTS} inputs"
    return None
