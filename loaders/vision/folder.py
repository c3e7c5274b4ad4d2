"""The tower in a Hugging Face folder, among the decoder's tensors."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.vision.kinds import DECODERS, Kind
from halfbyte.loaders.vision.stored import PATCHES, Renames, StoredTower, TowerStore

# transformers' own, which a saved config may leave out.
DEFAULTS: Mapping[Kind, Mapping[str, Any]] = {
    "idefics3": {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    "gemma3": {},
    "gemma4": {"num_hidden_layers": 16, "head_dim": 64},
    "gemma4_unified": {"mm_embed_dim": 3840},
    "qwen3_vl": {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16},
}
COMMON_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
SIGLIP: Renames = (
    (r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model)\.", "v."),
    (r"^v\.embeddings\.(patch|position)_embedding", r"v.\1_embd"),
    (r"^v\.encoder\.layers", "v.blk"),
    (r"^v\.post_layernorm", "v.post_ln"),
    (r"layer_norm([12])", r"ln\1"),
    (r"self_attn\.(q|k|v|out)_proj", r"attn_\1"),
    (r"mlp\.fc1", "ffn_up"),
    (r"mlp\.fc2", "ffn_down"),
    (r"^(model\.)?connector\.modality_projection\.proj", "mm.model.fc"),
    (r"^(model\.)?multi_modal_projector\.mm_input_projection_weight", "mm.input_projection.weight"),
    (r"^(model\.)?multi_modal_projector\.mm_soft_emb_norm", "mm.soft_emb_norm"),
)
QWEN: Renames = (
    (r"^(model\.)?visual\.", "v."),
    (r"^v\.blocks", "v.blk"),
    (r"^v\.patch_embed(\.proj)?", "v.patch_embd"),
    (r"^v\.pos_embed", "v.position_embd"),
    (r"^v\.merger\.norm", "v.post_ln"),
    (r"^v\.merger\.linear_fc1", "mm.0"),
    (r"^v\.merger\.linear_fc2", "mm.2"),
    (r"\.norm([12])", r".ln\1"),
    (r"attn\.qkv", "attn_qkv"),
    (r"attn\.proj", "attn_out"),
    (r"mlp\.linear_fc1", "ffn_up"),
    (r"mlp\.linear_fc2", "ffn_down"),
    (r"linear_(fc[12])", r"\1"),
)
GEMMA4: Renames = (
    (r"^(model\.)?embed_vision\.(multimodal_embedder\.)?embedding_projection", "mm.input_projection"),
    (r"^(model\.)?(vision_tower|vision_embedder|embed_vision)\.", "v."),
    (r"^v\.encoder\.layers", "v.blk"),
    (r"^v\.(patch_embedder\.input_proj|patch_dense)", "v.patch_embd"),
    (r"^v\.(patch_embedder\.position_embedding_table|pos_embedding)", "v.position_embd.weight"),
    (r"^v\.patch_ln", "v.patch_norm."),
    (r"^v\.pos_norm", "v.patch_norm.3"),
    (r"\.linear\.", "."),
    (r"self_attn\.o_proj", "attn_out"),
    (r"self_attn\.([qkv])_proj", r"attn_\1"),
    (r"self_attn\.([qk])_norm", r"attn_\1_norm"),
    (r"mlp\.(gate|up|down)_proj", r"ffn_\1"),
    (r"input_layernorm", "ln1"),
    (r"pre_feedforward_layernorm", "ln2"),
    (r"post_attention_layernorm", "attn_post_norm"),
    (r"post_feedforward_layernorm", "ffn_post_norm"),
)
RENAMES: Mapping[Kind, Renames] = {
    "idefics3": SIGLIP,
    "gemma3": SIGLIP,
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4,
    "qwen3_vl": QWEN,
}


class NoProcessor(LoadError):
    """A folder has a tower, and not the settings for pictures. Many are kept so, for text alone."""


def folder_tower(source: Source) -> StoredTower | None:
    """None if the model has no tower of ours, or was saved without it."""
    model_type = source.config.get("model_type")
    kind = next((kind for kind, types in DECODERS.items() if model_type in types), None)
    if kind is None or "vision_config" not in source.config:
        return None
    config = source.config.section("vision_config").with_defaults({**COMMON_DEFAULTS, **DEFAULTS[kind]})
    stored, renames = source.tensors, tuple(RENAMES[kind])
    for place, layer in enumerate(config.ids("deepstack_visual_indexes")):
        renames += ((rf"deepstack_merger_list\.{place}\.", f"deepstack.{layer}."),)
    lazy = {name: stored[name] for name in stored}
    tensors = TowerStore(stored.path, stored.files, lazy, renames, is_gguf=False)
    if PATCHES not in tensors:
        return None
    config = _in_common_form(kind, source.config, config, tensors)
    return StoredTower(kind, config, _processor(source.folder), tensors, source.quantize_config)


def _in_common_form(kind: Kind, whole: Config, config: Config, tensors: TowerStore) -> Config:
    width, patch = config.count("hidden_size"), config.count("patch_size")
    match kind:
        case "idefics3":
            return config.with_values(merge_size=whole.count("scale_factor", 2))
        case "gemma3":
            tensors.rearrange("mm.soft_emb_norm.weight", (width,), lambda weight: weight + 1)
            side = math.isqrt(whole.count("mm_tokens_per_image", 256))
            return config.with_values(merge_size=config.count("image_size") // patch // side)
        case "qwen3_vl":
            frames = config.count("temporal_patch_size", 2)  # a still is that many equal frames
            tensors.rearrange(PATCHES, (width, 3, patch, patch), lambda weight: weight.sum(2), frames)
            return config.with_values(
                merge_size=config.count("spatial_merge_size", 2),
                num_hidden_layers=config.count("depth"),
                num_attention_heads=config.count("num_heads"),
            )
        case "gemma4":
            _colours_first(tensors, PATCHES, (width, 3, patch, patch), patch)
            return config.with_values(merge_size=config.count("pooling_kernel_size", 3))
        case "gemma4_unified":
            width, merge = config.count("mm_embed_dim"), config.count("pooling_kernel_size", 3)
            side, table = patch * merge, "v.position_embd.weight"
            _colours_first(tensors, PATCHES, (width, 3, side, side), side)
            for name in ("v.patch_norm.1.weight", "v.patch_norm.1.bias"):
                _colours_first(tensors, name, (3 * side * side,), side)
            tensors.rearrange(table, (2, tensors[table].shape[0], width), lambda rows: rows.transpose(0, 1))
            return config.with_values(hidden_size=width, merge_size=merge)


def _colours_first(tensors: TowerStore, name: str, shape: tuple[int, ...], side: int) -> None:
    tensors.rearrange(name, shape, lambda weight: weight.reshape(-1, side * side, 3).transpose(1, 2))


def _processor(folder: Path) -> Config:
    nested = Config.read(folder / "processor_config.json", optional=True).section("image_processor")
    if nested.values:
        return nested
    if not (path := folder / "preprocessor_config.json").exists():
        raise NoProcessor(f"{path} is missing; add it, or delete the model and download it again")
    return Config.read(path)
