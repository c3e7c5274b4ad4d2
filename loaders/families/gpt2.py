"""GPT-2."""

from collections.abc import Callable
from dataclasses import replace

from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import BlockNames, Family, Layout, activation, even_share, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

QKV = "attn.c_attn"
ATTENTION = BlockNames(norm="ln_1", linears={"query": QKV, "key": QKV, "value": QKV, "output": "attn.c_proj"})
MLP = BlockNames(norm="ln_2", linears={"up": "mlp.c_fc", "down": "mlp.c_proj"})


def gpt_attention(config: Config) -> SelfAttention:
    """Attention's sizes, which GPT-2 and GPT-J spell alike."""
    heads_key = config.spelling("n_head", "num_attention_heads")
    return SelfAttention(
        num_attention_heads=config.count(heads_key),
        num_key_value_heads=config.count(heads_key),
        head_dim=even_share(config, config.count(config.spelling("n_embd", "hidden_size")), heads_key),
    )


def gpt_spec(
    config: Config, family: str, positions: int, mixer_at: Callable[[int], SelfAttention]
) -> DecoderSpec:
    """The rest that they spell alike. `positions` is a default, and `mixer_at` takes a layer's index."""
    hidden_size = config.count(config.spelling("n_embd", "hidden_size"))
    layers = layer_count(config, config.spelling("n_layer", "num_hidden_layers"))
    mlp = Mlp(config.count("n_inner", 4 * hidden_size), activation(config, "activation_function", "gelu_new"))
    positions_key = config.spelling("n_positions", "max_position_embeddings")
    return DecoderSpec(
        family=family,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=tuple(LayerSpec(mixer_at(index), mlp) for index in range(layers)),
        max_position_embeddings=config.count(positions_key, positions),
        norm_kind="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
    )


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    if config.flag("add_cross_attention", False):
        raise config.wrong("add_cross_attention", "false: halfbyte runs decoders that have no encoder")
    attention = gpt_attention(config)
    scale = attention.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    spec = gpt_spec(
        config,
        "gpt2",
        1024,
        lambda index: replace(attention, scale=scale / (index + 1) if by_layer else scale),
    )
    layout = Layout(
        base="transformer.",
        tokens="wte",
        positions="wpe",
        layers="h",
        blocks={SelfAttention: ATTENTION, Mlp: MLP},
        biased_role="up",
        final_norm="ln_f",
        tied=config.flag("tie_word_embeddings", True),
        transposed=True,
    )
    return spec, layout


FAMILY = Family("gpt2", ("gpt2",), describe, falls_back=False)
