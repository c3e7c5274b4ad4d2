"""About how much memory a quantization takes, known before any weight is read."""

from collections.abc import Sequence
from typing import assert_never

from halfbyte.loaders.blocks import (
    Block,
    DeltaNet,
    LayerInput,
    MixtureOfExperts,
    Mlp,
    SelfAttention,
    ShortConvolution,
)
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.modules.quantize.layers import batch_windows, lent_pages
from halfbyte.modules.quantize.sensitivity import LOGITS_AT_ONCE


def working_bytes(checkpoint: NativeCheckpoint, bits: int, shape: Sequence[int], on_cpu: bool) -> int:
    """The system memory at the peak, for at most `bits` and calibration text of `shape`.

    The matrices in hand count only `on_cpu`.
    """
    windows, window = shape
    tokens, batch_tokens = windows * window, min(windows, batch_windows(window)) * window
    spec, hidden = checkpoint.spec, checkpoint.spec.hidden_size
    lent = sum(buffer.width for buffer in lent_pages(spec))  # saving them takes copies
    widest = max(_held_values(block, hidden) for block in spec.blocks)
    activations = 8 * tokens * (2 * hidden + 3 * lent + widest)  # in float32, for both models
    layer_inputs = 4 * tokens * spec.layer_input.inputs.width if spec.layer_input else 0

    most_inputs = max(inputs for _, inputs in spec.linear_shapes)
    most_outputs = max(_fitted_outputs(block) for block in spec.blocks)
    matrices = 4 * (6 * most_inputs**2 + 9 * most_outputs * hidden)  # copies of a Hessian, and of the weights
    experts = max(_expert_weights(block, hidden) for block in spec.blocks)
    held_experts = experts * (16 + bits + 1) // 8  # as they were read, and rounded with their scales
    tables = sum(2 * table.out_features * table.in_features for table in checkpoint.tables)
    # Gradients need a batch's activations from a whole layer, or a few copies of some logits.
    backward = 4 * max(6 * LOGITS_AT_ONCE, 8 * batch_tokens * (2 * hidden + widest)) * on_cpu
    # The embeddings are let go before a layer is read. Centring or rounding them makes a copy.
    outside = 8 * tokens * hidden + 2 * tables
    return layer_inputs + backward + max(outside, activations + held_experts + matrices * on_cpu)


def _held_values(block: Block, hidden: int) -> int:
    """The most values that are held for each token while the block runs, beside the residual stream."""
    match block:
        case SelfAttention() | Mlp():
            return block.widest_activation
        case DeltaNet():
            return block.widest_activation + block.convolved_width
        case ShortConvolution():
            return 3 * block.channels
        case MixtureOfExperts():
            shared = block.shared.intermediate_size if block.shared else 0
            return 3 * hidden + 3 * block.num_experts + block.intermediate_size + shared
        case LayerInput():
            return block.width
        case _:
            assert_never(block)


def _fitted_outputs(block: Block) -> int:
    match block:
        case MixtureOfExperts():
            return max(block.intermediate_size, block.shared.intermediate_size if block.shared else 0)
        case LayerInput():
            return block.width
        case _:
            return block.widest_activation


def _expert_weights(block: Block, hidden: int) -> int:
    is_sparse = isinstance(block, MixtureOfExperts)
    return sum(outputs * inputs for outputs, inputs in block.linear_shapes(hidden).values()) * is_sparse
