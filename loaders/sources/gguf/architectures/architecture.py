"""What an architecture's file provides."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from halfbyte.loaders.sources.gguf.modules import Fusion, Modules
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

Fields = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Description:
    config: Fields
    outer: Modules
    layer: Callable[[int], Modules]  # given an index; they are taken from the file in their order
    _: KW_ONLY
    layers: str = "model.layers"  # what Hugging Face has for `blk`
    fusions: Mapping[str, Fusion] = field(default_factory=dict)  # tensors in which modules' rows take turns
    draft: Modules = field(default_factory=dict)  # of the first draft layer, under Hugging Face's whole names


@dataclass(frozen=True, slots=True)
class Architecture:
    describe: Callable[[Settings, Sizes, StoredTensors], Description]
    _: KW_ONLY
    drafts: bool = False  # its last layers may be draft layers
    kv_by_layer: bool = False  # its layers may differ in their KV heads
    pools: bool = False  # it may be an embedder or a reranker
    looks_both_ways: bool = False
