"""Rounds a model's float linears as they are read."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from halfbyte.kernels.ops import Projection
from halfbyte.loaders.adapters.sites import block_site
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.rtn import naming_bad_weights, round_projection
from halfbyte.loaders.spec import InputWeights, LayerWeights, OutputWeights, WeightReader
from halfbyte.loaders.table_rounding import Map, round_to_table
from halfbyte.modules.model.rounding.choice import extra_bits, gets_table
from halfbyte.modules.model.rounding.importance import Probe

MOST_THREADS = 16  # more would wait for the GIL


def round_linear(
    part: Projection, rounding: Quantization, importance: Tensor | None = None, each: Map = map
) -> Projection:
    """One that is already quantized stays as it is."""
    if not (isinstance(part.weight, Tensor) and gets_table(rounding, part.weight.shape[1])):
        return round_projection(part, rounding.bits, rounding.group_size)
    with naming_bad_weights():
        return Projection(round_to_table(part.weight, rounding.bits, importance, each), part.bias)


def round_layer(
    weights: LayerWeights,
    rounding: Quantization,
    extra: Mapping[str, int] | None = None,
    probe: Probe | None = None,
) -> LayerWeights:
    """`extra` is the mixer's `extra_bits`. `probe` has come as far as this layer, and passes through it."""
    with _own_threads() if rounding.table else nullcontext(map) as each:
        index, importance = (probe.layers_done, probe.through(weights, each)) if probe else (0, {})

        def rounded(place: int, role: str, part: Projection) -> Projection:
            bits = rounding.bits
            if extra and place == 0 and gets_table(rounding, part.weight.shape[1]):
                bits += extra.get(role, 0)
            own = importance.get(block_site(index, place, role))
            return round_linear(part, replace(rounding, bits=bits), own, each)

        blocks = [
            replace(block, linears={role: rounded(place, role, part) for role, part in block.linears.items()})
            for place, block in enumerate(weights)
        ]
    return LayerWeights(*blocks)


@contextmanager
def _own_threads() -> Iterator[Map]:
    """A `map` on as many threads as torch had, while torch has one.

    Torch's own threads would order float sums by their number, and the weights would then depend on it.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(min(threads, MOST_THREADS), "rounding", torch.set_num_threads, (1,)) as pool:
            yield pool.map if threads > 1 else map
    finally:
        torch.set_num_threads(threads)


class RoundedModel:
    """A WeightReader that rounds the layers' linears of `source`, which reads `checkpoint`.

    Layers are best read in order: any other makes the probe pass through the earlier ones again.
    """

    def __init__(self, checkpoint: NativeCheckpoint, source: WeightReader, rounding: Quantization) -> None:
        self._checkpoint, self._source, self._rounding = checkpoint, source, rounding
        # Decoding MXFP4 experts for the probe would take far longer than the rest of the load.
        self._probes = rounding.table and checkpoint.quantization.format == "float"
        self._probe: Probe | None = None

    def inputs(self) -> InputWeights:
        weights = self._source.inputs()
        if self._probes:
            spec, first = self._checkpoint.spec, self._checkpoint.source.config.get("bos_token_id")
            opening = [first] if isinstance(first, int) and 0 <= first < spec.vocab_size else []
            with _own_threads():
                self._probe = Probe(spec, opening, weights)
        return weights

    def layer(self, index: int) -> LayerWeights:
        if self._probes and (self._probe is None or self._probe.layers_done > index):
            self.inputs()
        while self._probe and self._probe.layers_done < index:
            with _own_threads() as each:
                self._probe.through(self._source.layer(self._probe.layers_done), each)
        spec = self._checkpoint.spec
        extra = extra_bits(spec.layers[index], spec.hidden_size)
        return round_layer(self._source.layer(index), self._rounding, extra, self._probe)

    def outputs(self) -> OutputWeights:
        return self._source.outputs()
