"""GPT-NeoX and Pythia."""

from dataclasses import replace

from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import BlockNames, Family, Layout, activation, even_share, layer_count
from halfbyte.loaders.families.rope import read_rotary
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

QKV = "attention.query_key_value"
ATTENTION = BlockNames(
    norm="input_layernorm", linears={"query": QKV, "key": QKV, "value": QKV, "output": "attention.dense"}
)
MLP = BlockNames(
    norm="post_attention_layernorm", linears={"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"}
)


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = even_share(config, hidden_size, "num_attention_heads")
    positions = config.count("max_position_embeddings", 2048)
    rotary, positions = read_rotary(config, head_dim, positions, default_fraction=0.25)
    layer = LayerSpec(
        SelfAttention(num_attention_heads=heads, num_key_value_heads=heads, head_dim=head_dim, rotary=rotary),
        Mlp(config.count("intermediate_size"), activation(config, "hidden_act", "gelu")),
    )
    spec = DecoderSpec(
        family="gptneox",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=(layer,) * layer_count(config),
        max_position_embeddings=positions,
        norm_kind="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        parallel_residual=config.flag("use_parallel_residual", True),
    )
    layout = Layout(
        base="gpt_neox.",
        tokens="embed_in",
        layers="layers",
        blocks={SelfAttention: replace(ATTENTION, interleave={QKV: heads}), Mlp: MLP},
        biased_role="up",
        final_norm="final_layer_norm",
        head="embed_out",
        tied=config.flag("tie_word_embeddings", False),
    )
    return spec, layout


FAMILY = Family("gptneox", ("gpt_neox",), describe, falls_back=False)
