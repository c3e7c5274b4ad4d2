"""What a format needs to know of each linear before anything is written."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint, usual
from halfbyte.loaders.formats.format import LinearName


@dataclass(frozen=True, slots=True)
class LinearFacts:
    linear: LinearName
    bits: int = 16
    group_size: int | None = None  # -1 is per-channel; None for floats
    act_order: bool = False
    symmetric: bool = True
    has_zero_point_0: bool = False

    def has_groups_of(self, size: int) -> bool:
        """Whether it has this group size. A layer no wider than one group suits any larger size."""
        return self.group_size == size or (self.group_size == -1 and size >= self.linear.in_features)


def survey(model: Checkpoint, replacements: Mapping[str, QuantizedWeight] | None = None) -> list[LinearFacts]:
    """The blocks' linears, and any other that is quantized. It reads no stored codes."""
    blocks, layers = set(model.block_linears()), []
    for linear, found in model.linears.items():
        if replacements is not None and (weight := replacements.get(linear.name)) is not None:
            assert weight.shape == (linear.out_features, linear.in_features)
            bits, zeros = weight.bits, weight.zero_points
            group_size: int | None = -1 if len(zeros) == 1 else weight.group_size
            act_order = bool((weight.input_groups().diff() < 0).any())
        elif found.read_zeros:
            bits, group_size, act_order = found.bits, found.group_size, found.act_order
            with model.store.naming_damage(linear.name):
                zeros = found.read_zeros()
        else:
            layers += [LinearFacts(linear)] if linear in blocks else []
            continue
        lowest, highest = map(int, zeros.aminmax())
        symmetric = lowest == highest == 2 ** (bits - 1)
        layers.append(LinearFacts(linear, bits, group_size, act_order, symmetric, lowest == 0))
    return layers


def kind_of(model: Checkpoint) -> str:
    """What a message calls the model's quantization."""
    return "MXFP4" if model.quantization.format == "mxfp4" else str(model.quantization)


def usual_group_size(layers: list[LinearFacts]) -> int:
    return usual([layer.group_size for layer in layers if layer.group_size and layer.group_size > 0] or [-1])
