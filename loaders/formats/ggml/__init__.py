"""The matrices of a GGUF, each in its own GGML type. Every value stays as the file has it."""

from torch import Tensor

from halfbyte.loaders.formats.floats import require_finite
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.formats.ggml.decoder import decoder_of
from halfbyte.loaders.tensors import TensorStore


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name, shape = f"{linear.name}.weight", (linear.out_features, linear.in_features)
    if not store.keeps_types or name not in store:
        return None
    stored, sibling = store[name], f"{linear.name}.scale"
    scale = store.expect(sibling, 1, dtypes=FLOAT_TYPES) if sibling in store else None

    def gain() -> float:
        return 1.0 if scale is None else float(require_finite(scale.read()))

    if stored.ggml_type:
        store.expect(name, *shape, dtypes=[stored.dtype])
        decoder = decoder_of(stored.ggml_type)
        return LazyLinear(
            "gguf",
            decoder.bits,
            decoder.group_size,
            False,
            lambda: decoder.read(stored, gain()),
            scale_bits=decoder.scale_bits,
            narrow_bits=decoder.narrow_bits,
        )

    store.expect(name, *(shape[::-1] if linear.transposed else shape), dtypes=FLOAT_TYPES)

    def read_floats() -> Tensor:
        weight = require_finite(stored.read() if scale is None else stored.read().float() * gain())
        return weight.T.contiguous() if linear.transposed else weight

    return LazyLinear("float", 32 if scale else 8 * stored.dtype.itemsize, None, False, read_floats)
