"""LLaMA, and Mistral, Qwen2 and Qwen3, which add sliding windows, QKV biases and QK norms to it."""

from dataclasses import replace

from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import BlockNames, Family, Layout, activation, even_share, layer_count
from halfbyte.loaders.families.rope import read_rotary
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

ATTENTION = BlockNames(
    norm="input_layernorm",
    linears={
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.o_proj",
    },
    norms={"query": "self_attn.q_norm", "key": "self_attn.k_norm"},
)
MLP = BlockNames(
    norm="post_attention_layernorm",
    linears={"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"},
)


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    layers = layer_count(config)
    is_qwen3 = model_type == "qwen3"
    head_dim = config.count("head_dim", 128 if is_qwen3 else max(1, hidden_size // heads))
    if "num_key_value_heads" in config:
        even_share(config, heads, "num_key_value_heads")
    # March 2023 configs have only max_sequence_length; some scaled models give their context there.
    positions = max(config.count("max_position_embeddings", 1), config.count("max_sequence_length", 1))
    rotary, positions = read_rotary(config, head_dim, positions if positions > 1 else 2048)
    attention = SelfAttention(
        num_attention_heads=heads,
        num_key_value_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        rotary=rotary,
        qk_norm=is_qwen3,
    )
    mlp = Mlp(config.count("intermediate_size"), activation(config, "hidden_act", "silu"), gated=True)
    windows = _sliding_windows(config, model_type, layers)
    spec = DecoderSpec(
        family="llama",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        layers=tuple(LayerSpec(replace(attention, sliding_window=window), mlp) for window in windows),
        max_position_embeddings=positions,
        norm_kind="rms",
        norm_eps=config.number("rms_norm_eps", 1e-6),
    )
    layout = Layout(
        base="model.",
        tokens="embed_tokens",
        layers="layers",
        blocks={SelfAttention: ATTENTION, Mlp: MLP},
        biased_role="query" if model_type == "qwen2" else None,
        final_norm="norm",
        tied=config.flag("tie_word_embeddings", False),
    )
    return spec, layout


def _sliding_windows(config: Config, model_type: str, layers: int) -> tuple[int | None, ...]:
    is_mistral = model_type == "mistral"
    enabled = is_mistral or (model_type != "llama" and config.flag("use_sliding_window", False))
    if not enabled or config.values.get("sliding_window", 4096) is None:  # null is no window; absent is 4096
        return (None,) * layers
    window = config.count("sliding_window", 4096)
    if kinds := config.items("layer_types"):
        if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.wrong(
                "layer_types", f"full_attention or sliding_attention for each of {layers} layers"
            )
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = 0 if is_mistral else config.count("max_window_layers", 28, minimum=0)
    return tuple(window if index >= first else None for index in range(layers))


FAMILY = Family("llama", ("llama", "mistral", "qwen2", "qwen3"), describe)
