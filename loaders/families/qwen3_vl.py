"""Qwen3-VL's decoder: Qwen3 or its mixture of experts, with three axes of position for pictures."""

from dataclasses import replace

from halfbyte.loaders.blocks import SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families import llama, qwen3_moe
from halfbyte.loaders.families.family import Family, Layout
from halfbyte.loaders.families.rope import rope_section
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
USUAL_SECTIONS = (24, 20, 20)


def with_grid(attention: SelfAttention, config: Config, usual: tuple[int, int, int]) -> SelfAttention:
    """`usual` are the rotary pairs of time, rows and columns, for a config that does not state them."""
    rope = rope_section(config)
    sections = rope.ids("mrope_section") or usual
    if len(sections) != len(usual):
        raise rope.wrong("mrope_section", "three whole numbers")
    assert attention.rotary
    stated = {**attention.rotary.stated, "mrope_section": list(sections)}
    rotary = replace(attention.rotary, grid_pairs=(sections[1], sections[2]), stated=stated)
    return replace(attention, rotary=rotary)


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    if "moe" in model_type:
        spec, layout = qwen3_moe.describe(config.with_values(norm_topk_prob=True), model_type)
    else:
        spec, layout = llama.describe(config, "qwen3")

    def turned(layer: LayerSpec) -> LayerSpec:
        assert isinstance(layer.mixer, SelfAttention)
        return replace(layer, mixer=with_grid(layer.mixer, config, USUAL_SECTIONS))

    return replace(spec, family="qwen3_vl", layers=tuple(map(turned, spec.layers)), deepstack=True), layout


FAMILY = Family(
    "qwen3_vl",
    ("qwen3_vl", "qwen3_vl_text", "qwen3_vl_moe", "qwen3_vl_moe_text"),
    describe,
    DEFAULTS,
    nested=("qwen3_vl", "qwen3_vl_moe"),
)
