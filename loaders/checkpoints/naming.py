"""Fits a family's layout to one file, which may nest the decoder, or use other names for some modules."""

from dataclasses import replace
from typing import NamedTuple

from halfbyte.loaders.blocks import Block, MixtureOfExperts
from halfbyte.loaders.checkpoints.stacks import unstack
from halfbyte.loaders.families.family import BlockNames, Layout
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.loaders.tensors import TensorStore

# Where a model with towers has its decoder, and what then comes before its head's name.
NESTED_BASES = {
    "model.language_model.": "",
    "language_model.model.": "language_model.",
    "language_model.": "",
    "model.text_model.": "",
}
# Text needs neither the towers for pictures and sound nor the layers that draft further tokens.
TOWERS = (
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "mtp",
    "multi_modal_projector",
    "vision_embedder",
    "vision_model",
    "vision_tower",
    "visual",
)
TOWER_PREFIXES = tuple(f"{base}{tower}." for base in ("", "model.") for tower in TOWERS)


class Naming(NamedTuple):
    store: TensorStore  # with stacked experts apart
    layout: Layout  # with the file's names
    base: str  # the layout's, or nothing in a file that was saved from the bare decoder


def fit_names(store: TensorStore, spec: DecoderSpec, layout: Layout) -> Naming:
    modules = {name.rpartition(".")[0] for name in store}
    nested = next((base for base in NESTED_BASES if f"{base}{layout.final_norm}" in modules), None)
    if nested:
        layout = replace(layout, base=nested, head=NESTED_BASES[nested] + layout.head)
    base = layout.base if any(name.startswith(layout.base) for name in store) else ""

    blocks: dict[type[Block], BlockNames] = {}
    sparse: dict[str, MixtureOfExperts] = {}
    for index, layer in enumerate(spec.layers):
        prefix = f"{base}{layout.layers}.{index}."
        for block in layer:
            if type(block) not in blocks:
                blocks[type(block)] = _chosen(layout.blocks[type(block)], prefix, modules)
            if isinstance(block, MixtureOfExperts):
                sparse[prefix] = block
    if sparse:
        store = unstack(store, blocks[MixtureOfExperts], sparse, spec.hidden_size)
    return Naming(store, replace(layout, blocks=blocks), base)


def _chosen(names: BlockNames, prefix: str, modules: set[str]) -> BlockNames:
    """The names, with the alternatives that the layer at `prefix` uses."""
    linears = dict(names.linears)
    for alternative in names.alternatives:
        if prefix + next(iter(alternative.values())).format(0) in modules:
            linears |= alternative
    return replace(names, linears=linears, alternatives=())
