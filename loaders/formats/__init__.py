"""The registry of weight formats. Each layer's own tensors decide which one it is in."""

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats import awq, compressed_tensors, floats, ggml, gptq, gptq_legacy, marlin, mxfp4
from halfbyte.loaders.formats.format import Format, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.tensors import TensorStore

# The first to claim a layer has it. gptq claims any qweight, so formats that share the name go before it.
FORMATS: tuple[Format, ...] = (
    ggml.find,
    gptq_legacy.find,
    awq.find,
    gptq.find,
    marlin.find,
    compressed_tensors.find,
    mxfp4.find,
    floats.find,
)


def find_linear(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear:
    for find in FORMATS:
        if found := find(store, linear, config):
            return found
    config.require_known()
    raise LoadError(
        f"{store.path} has no weights for {linear.name}; it is incomplete, or belongs to another model"
    )
