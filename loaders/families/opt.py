"""OPT. The 350M size alone norms after each residual sum, and projects its narrower embeddings."""

from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import BlockNames, Family, Layout, activation, even_share, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

ATTENTION = BlockNames(
    norm="self_attn_layer_norm",
    linears={
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.out_proj",
    },
)
MLP = BlockNames(norm="final_layer_norm", linears={"up": "fc1", "down": "fc2"})


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    embedding_size = config.count("word_embed_proj_dim", hidden_size)
    projected = embedding_size != hidden_size
    pre_norm = config.flag("do_layer_norm_before", True)
    head_dim = even_share(config, hidden_size, "num_attention_heads")
    layer = LayerSpec(
        SelfAttention(num_attention_heads=heads, num_key_value_heads=heads, head_dim=head_dim),
        Mlp(config.count("ffn_dim"), activation(config, "activation_function", "relu")),
    )
    spec = DecoderSpec(
        family="opt",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=(layer,) * layer_count(config),
        max_position_embeddings=config.count("max_position_embeddings", 2048),
        norm_kind="layer",
        norm_eps=1e-5,
        post_norm=not pre_norm,
        word_embed_proj_dim=embedding_size if projected else None,
    )
    has_final_norm = pre_norm and not config.flag("_remove_final_layer_norm", False)
    layout = Layout(
        base="model.",
        tokens="decoder.embed_tokens",
        positions="decoder.embed_positions",
        position_offset=2,
        project_in="decoder.project_in" if projected else None,
        layers="decoder.layers",
        blocks={SelfAttention: ATTENTION, Mlp: MLP},
        biased_role="up",
        final_norm="decoder.final_layer_norm" if has_final_norm else None,
        project_out="decoder.project_out" if projected else None,
        tied=config.flag("tie_word_embeddings", True),
        affine_norms=config.flag("layer_norm_elementwise_affine", True),
    )
    return spec, layout


FAMILY = Family("opt", ("opt",), describe, falls_back=False)
