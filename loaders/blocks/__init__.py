"""The blocks that layers are made of: mixers, which mix tokens, and feed-forwards, which work on each alone.

A block is an immutable spec that names its weights by role and turns them into ops. Checkpoints, rounding,
memory estimates and the quantizer know one only by what `BaseBlock` declares.
"""

from halfbyte.loaders.blocks.attention import SelfAttention
from halfbyte.loaders.blocks.convolution import ShortConvolution
from halfbyte.loaders.blocks.delta_net import DeltaNet
from halfbyte.loaders.blocks.experts import MixtureOfExperts
from halfbyte.loaders.blocks.layer_input import LayerInput
from halfbyte.loaders.blocks.mlp import Mlp

Block = SelfAttention | DeltaNet | ShortConvolution | Mlp | MixtureOfExperts | LayerInput
