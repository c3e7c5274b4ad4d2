"""Gemma 4: wider global heads, shared KV, inputs for each layer, and experts beside the dense MLP."""

from dataclasses import replace

from halfbyte.loaders.blocks import Block, LayerInput, MixtureOfExperts, Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    FULL,
    MLP,
    SLIDING,
    decoder_layout,
    expert_names,
    layer_kinds,
    read_attention,
    read_expert_counts,
    read_window,
    stacked,
)
from halfbyte.loaders.families.family import BlockNames, Family, LayerInputNames, Layout
from halfbyte.loaders.families.gemma import ATTENTION_NAMES, MLP_NAMES, gemma_mlp, gemma_spec, rope_of_kind
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

NAMES: dict[type[Block], BlockNames] = {
    SelfAttention: ATTENTION_NAMES,
    Mlp: MLP_NAMES,
    MixtureOfExperts: replace(
        MLP_NAMES,
        linears={**MLP.linears, "router": "router.proj", **expert_names("experts")},
        alternatives=(expert_names("moe.experts"),),
        norms={
            "experts_input": "pre_feedforward_layernorm_2",
            "experts_output": "post_feedforward_layernorm_2",
            "shared_output": "post_feedforward_layernorm_1",
        },
        tensors={"router_scale": "router.scale", "expert_scales": "router.per_expert_scale"},
        stacks=(stacked("experts"),),
    ),
    LayerInput: BlockNames(
        norm=None,
        linears={"gate": "per_layer_input_gate", "down": "per_layer_projection"},
        branch_norm="post_per_layer_input_norm",
    ),
}
INPUT_NAMES = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
ROPE: dict[str, dict[str, object]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
LAYER_KEYS = frozenset({"head_dim", "num_key_value_heads"})


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    is_unified = "unified" in model_type
    config = config.with_defaults({"sliding_window": 1024 if is_unified else 512})
    kinds = [*layer_kinds(config, SLIDING, 6)[:-1], FULL]
    mixers = _shared(config, kinds, [_attention(own, kind) for own, kind in _layer_configs(config, kinds)])
    width = 0 if is_unified else config.count("hidden_size_per_layer_input", 256, minimum=0)
    layers = []
    for index, mixer in enumerate(mixers):
        mlp = gemma_mlp(config)
        if mixer.borrows and config.flag("use_double_wide_mlp", False):
            mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
        own_input = LayerInput(width=width, index=index, layers=len(kinds), activation=mlp.activation)
        layers.append(LayerSpec(mixer, _feed_forward(config, mlp), own_input if width else None))
    spec = gemma_spec(config, "gemma4", layers, config.count("max_position_embeddings"))

    rows = config.count("vocab_size_per_layer_input", spec.vocab_size) if width else spec.vocab_size
    if rows < spec.vocab_size:
        raise config.unsupported("vocab_size_per_layer_input", f"at least the vocabulary's {spec.vocab_size}")
    borrowers = [index for index, mixer in enumerate(mixers) if mixer.borrows]
    layout = replace(
        decoder_layout(config, NAMES),
        layer_scale="layer_scalar",
        layer_inputs=LayerInputNames(*INPUT_NAMES, rows),
        spare=tuple(f"{index}.self_attn.{part}_" for index in borrowers for part in "kv"),
    )
    pad = next((token for token in config.ids("pad_token_id") if token < spec.vocab_size), 0)
    return replace(spec, picture_token=pad), layout


def _layer_configs(config: Config, kinds: list[str]) -> list[tuple[Config, str]]:
    """The config as each layer has it, with the layer's kind."""
    stated = config.section("per_layer_config")
    by_index = {key.lstrip("0") or "0": stated.section(key).values for key in stated.values}
    if any(own.keys() - LAYER_KEYS for own in by_index.values()):
        raise config.unsupported("per_layer_config", f"only of {' and '.join(sorted(LAYER_KEYS))}")
    if "per_layer_config" not in config.values:
        wide = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            wide["num_key_value_heads"] = config.count("num_global_key_value_heads")
        by_index = {str(index): wide for index, kind in enumerate(kinds) if kind == FULL}
    return [(config.with_values(**by_index.get(str(index), {})), kind) for index, kind in enumerate(kinds)]


def _attention(config: Config, kind: str) -> SelfAttention:
    rope = rope_of_kind(config, config.spelling("rope_scaling", "rope_parameters"), kind) or ROPE[kind]
    attention, positions = read_attention(config.with_values(rope_scaling=None, rope_parameters=dict(rope)))
    return replace(
        attention,
        scale=1.0,
        sliding_window=read_window(config, positions) if kind == SLIDING else None,
        qk_norm=True,
        both_ways=kind == SLIDING,
        value_norm_eps=config.number("rms_norm_eps", 1e-6),
        keys_as_values=kind == FULL and config.flag("attention_k_eq_v", False),
    )


def _shared(config: Config, kinds: list[str], mixers: list[SelfAttention]) -> list[SelfAttention]:
    """The mixers, of which the last read the KV of the last earlier layer of their kind."""
    first = len(kinds) - config.count("num_kv_shared_layers", 0, minimum=0)
    lenders = {kind: index for index, kind in enumerate(kinds[: max(first, 0)])}
    shared = list(mixers)
    for index in range(max(first, 0), len(kinds)):
        kind = kinds[index]
        if kind not in lenders or mixers[lenders[kind]] != mixers[index]:
            raise config.wrong(
                "num_kv_shared_layers", f"few enough to leave a layer like layer {index} its KV"
            )
        shared[lenders[kind]] = replace(mixers[lenders[kind]], lends=kind)
        shared[index] = replace(mixers[index], borrows=kind)
    return shared


def _feed_forward(config: Config, mlp: Mlp) -> Block:
    if not config.flag("enable_moe_block", False):
        return mlp
    count, chosen = read_expert_counts(config, "num_experts", chosen_key="top_k_experts")
    return MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=config.count(config.spelling("moe_intermediate_size", "expert_intermediate_size")),
        activation=mlp.activation,
        shared=mlp,
        separate_norms=True,
    )


FAMILY = Family(
    "gemma4",
    ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    describe,
    DEFAULTS,
    nested=("gemma4", "gemma4_unified"),
)
