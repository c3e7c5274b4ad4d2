"""The blocks that layers are made of: mixers, which mix tokens, and feed-forwards, which work on each alone.

A block is an immutable spec that names its weights by role and turns them into ops. Each provides:

    linear_shapes(hidden_size)    its linears' (outputs, inputs) by role, in the order in which they run
    norm_widths                   the norms inside it, by role
    kv_bytes_per_token            what it caches
    widest_activation             the values in a row of its widest buffer
    branch(hidden, norm, weights) its ops

Checkpoints, rounding, memory estimates and the quantizer know a block by these alone.
"""

from halfbyte.loaders.blocks.attention import SelfAttention
from halfbyte.loaders.blocks.mlp import Mlp

Block = SelfAttention | Mlp
