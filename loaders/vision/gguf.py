"""The tower in a GGUF: llama.cpp's mmproj file, or Ollama's file, which holds the decoder too."""

from collections.abc import Mapping
from typing import Any

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.gguf_source import lazy_tensor
from halfbyte.loaders.vision.folder import QWEN
from halfbyte.loaders.vision.kinds import IN_OLLAMA, PROJECTORS, Kind, has_tower
from halfbyte.loaders.vision.stored import PATCHES, Renames, StoredTower, TowerStore

OLLAMA_GEMMA3: Renames = (
    (r"^v\.(patch|position)_embedding", r"v.\1_embd"),
    (r"^v\.post_layernorm", "v.post_ln"),
    (r"layer_norm([12])", r"ln\1"),
    (r"attn_output", "attn_out"),
    (r"mlp\.fc1", "ffn_up"),
    (r"mlp\.fc2", "ffn_down"),
    (r"^mm\.mm_", "mm."),
)
# The first converters had these two the wrong way round.
SWAPPED: Renames = ((r"ffn_up", "ffn_first"), (r"ffn_down", "ffn_up"), (r"ffn_first", "ffn_down"))
CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "rope_theta": "rope.freq_base",
}
MERGE_SIZES: Mapping[Kind, int] = {
    "idefics3": 2,
    "gemma3": 4,
    "gemma4": 3,
    "gemma4_unified": 3,
    "qwen3_vl": 2,
}


def gguf_tower(header: Header) -> StoredTower:
    kind, prefix = _kind(header), f"{header.architecture}.vision."
    values = {
        key.removeprefix(prefix): _plain(header.metadata[key])
        for key in header.metadata
        if key.startswith(prefix)
    }
    stated = Config(f"{header.path} ({prefix}*)", values)
    flags = stated.items("is_deepstack_layers")
    deepstack = stated.ids("deepstack_visual_indexes") or [index for index, flag in enumerate(flags) if flag]
    tensors = _tensors(header, kind, stated, deepstack)
    merge = stated.count(stated.spelling("projector.scale_factor", "spatial_merge_size"), MERGE_SIZES[kind])
    config = Config(str(header.path), {ours: stated.get(theirs) for ours, theirs in CONFIG_KEYS.items()})
    config = config.with_values(merge_size=merge, deepstack_visual_indexes=deepstack)
    if (first := "v.blk.0.ffn_up.weight") in tensors:
        config = config.with_values(intermediate_size=tensors[first].shape[0])
    quantize_config = QuantizeConfig.read(header.path, config)
    return StoredTower(kind, config, _processor(kind, stated), tensors, quantize_config)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _kind(header: Header) -> Kind:
    if not has_tower(header):
        raise LoadError(f"{header.path} holds no tower for pictures; give the model's mmproj file")
    name, known = header.architecture, IN_OLLAMA
    if header.kind == "projector":
        name = header.metadata.text("clip.vision.projector_type") or header.metadata.text(
            "clip.projector_type"
        )
        known = PROJECTORS
    if name is None or name not in known:
        raise LoadError(
            f"{header.path} has a tower of the kind {shown(str(name))}, which halfbyte does not run; "
            f"it runs {', '.join(known)}"
        )
    return "gemma4_unified" if name == "gemma4" and "v.patch_norm.1.weight" in header.tensors else known[name]


def _tensors(header: Header, kind: Kind, stated: Config, deepstack: list[int]) -> TowerStore:
    width, patch = stated.count("embedding_length"), stated.count("patch_size")
    renames = tuple({"gemma3": OLLAMA_GEMMA3, "qwen3_vl": QWEN}.get(kind, ()))
    for place, layer in enumerate(deepstack):
        renames += ((rf"deepstack_merger\.{place}\.", f"deepstack.{layer}."),)
    if (down := header.tensors.get("v.blk.0.ffn_down.weight")) and down.shape[:1] != (width,):
        renames += tuple(SWAPPED)
    own = {name: entry for name, entry in header.tensors.items() if name.startswith(("v.", "mm."))}
    for name, entry in own.items():
        if entry.type.quantized and len(entry.shape) != 2:
            raise LoadError(f"{header.path}: {shown(name)} is quantized and is no matrix; get an F16 tower")
    lazy = {name: lazy_tensor(entry) for name, entry in own.items()}
    tensors = TowerStore(header.path, [header.path], lazy, renames, is_gguf=True)
    shape = width, 3, patch, patch
    if (second := f"{PATCHES}.1") in tensors:  # a still is two equal frames
        tensors.rearrange(second, shape, lambda weight: weight)
        tensors.rearrange(PATCHES, shape, lambda weight: weight.reshape(shape) + tensors.floats(second))
    elif kind == "qwen3_vl":
        tensors.rearrange(PATCHES, shape, lambda weight: weight.reshape(3 * width, 2, -1).sum(1), copies=2)
    elif kind == "gemma4_unified":
        side = patch * stated.count("projector.scale_factor", MERGE_SIZES[kind])
        tensors.rearrange(PATCHES, (width, 3, side, side), lambda weight: weight)
    return tensors


def _processor(kind: Kind, stated: Config) -> Config:
    """What a file leaves unsaid is as the family's makers have it."""
    values = {"image_mean": stated.get("image_mean"), "image_std": stated.get("image_std")}
    if kind == "idefics3":
        values["size"] = {"longest_edge": stated.count("preproc_image_size", 4 * stated.count("image_size"))}
    elif kind == "qwen3_vl":
        values["min_pixels"] = stated.get("image_min_pixels", stated.get("shortest_edge"))
        values["max_pixels"] = stated.get("image_max_pixels", stated.get("longest_edge"))
    return Config(stated.source, values)
