"""The names by which an Adapter knows a decoder's linears, whatever a file calls them."""

from collections.abc import Mapping
from dataclasses import replace

from halfbyte.kernels.ops import Projection
from halfbyte.loaders.spec import LayerWeights

HEAD, PROJECT_IN, PROJECT_OUT, LAYER_INPUTS = "head", "project_in", "project_out", "layer_inputs"


def block_site(layer: int, place: int, role: str) -> str:
    """`place` counts the blocks of a layer."""
    return f"{layer}.{place}.{role}"


def with_sites(weights: LayerWeights, layer: int) -> LayerWeights:
    def named(place: int, linears: Mapping[str, Projection]) -> dict[str, Projection]:
        return {role: replace(part, site=block_site(layer, place, role)) for role, part in linears.items()}

    blocks = [
        replace(own, linears=named(place, own.linears), small_linears=named(place, own.small_linears))
        for place, own in enumerate(weights)
    ]
    return LayerWeights(*blocks)
