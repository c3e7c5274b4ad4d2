"""A model with a named shape and random weights, under the same flags as a real one."""

from typing import Any

from halfbyte.kernels.backend import Backend
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.random_weights import RandomWeights, shape_spec
from halfbyte.loaders.spec import DecoderSpec, WeightSource
from halfbyte.modules.model.assemble import assemble
from halfbyte.modules.model.graph import Decoder
from halfbyte.modules.model.head import HEAD_BITS
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.memory import Footprint, choose_context, matrix_bytes
from halfbyte.modules.model.options import LoadOptions


class RandomModel(LazyModel):
    """4 bits in groups of 128 unless the options say otherwise."""

    spec: DecoderSpec

    def __init__(self, options: LoadOptions, name: str, act_order: bool = False) -> None:
        self.options, self.name = options, name
        self.spec = spec = shape_spec(name)
        if options.family is not None and options.family.lower() != spec.family:
            raise LoadError(f"{name} is a {spec.family} shape, not {options.family}; drop --gptq-model-type")
        bits = 4 if options.bits is None else options.bits or 16
        self.quantized = bits < 16
        if not self.quantized and (act_order or options.group_size):
            raise LoadError("unquantized weights have no groups; drop --groupsize and --act-order")
        self._weights = RandomWeights(spec, bits, options.group_size or 128, act_order)

    @property
    def recipe(self) -> dict[str, Any]:
        return super().recipe | {"shape": {"name": self.name, "act_order": self._weights.act_order}}

    def footprint(self, backend: Backend) -> Footprint:
        spec, weights, layers = self.spec, self._weights, self.spec.num_hidden_layers
        table = spec.vocab_size * spec.hidden_size
        group_size = weights.group_size if self.quantized else None
        return Footprint(
            inputs=2 * table,
            layers=(matrix_bytes(weights.layer_weights // layers, weights.bits, group_size),) * layers,
            head=matrix_bytes(table, HEAD_BITS, 128) if self.rounds_head(backend) else 2 * table,
        )

    def weights(self, rank: int = 0, ranks: int = 1) -> WeightSource:
        return self._weights


def shaped_decoder(
    shape: str, options: LoadOptions, backend: Backend, *, act_order: bool, max_rows: int, sequences: int
) -> Decoder:
    blueprint = RandomModel(options, shape, act_order)
    return assemble(
        blueprint, backend, choose_context(blueprint.spec, options.context_size), max_rows, sequences
    )
