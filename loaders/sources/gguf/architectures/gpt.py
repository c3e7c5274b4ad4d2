"""GPT-2 and GPT-NeoX."""

from dataclasses import replace

import numpy as np

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.modules import Module, head, layer_norm, linear, table
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import KV_HEADS, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

EPSILON = "attention.layer_norm_epsilon"


def require_plain_heads(settings: Settings, sizes: Sizes) -> None:
    if sizes.kv_heads != sizes.heads:
        raise settings.wrong(KV_HEADS, f"the number of heads, {sizes.heads}")
    if sizes.queries != sizes.hidden:
        raise settings.wrong("attention.key_length", "the width divided by the number of heads")


def gptneox(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    require_plain_heads(settings, sizes)
    hidden, width = sizes.hidden, settings.count("feed_forward_length")
    rotated = rope.rotated_dimensions(settings, sizes)
    config = {
        **common.model("gpt_neox", "GPTNeoX"),
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "max_position_embeddings": sizes.positions,
        "hidden_act": "gelu",  # a file does not say which GELU; this is Pythia's
        "layer_norm_eps": settings.number(EPSILON, most=1),
        "use_parallel_residual": settings.flag("use_parallel_residual", True),
        "attention_bias": stored.in_any_layer("attn_qkv.bias"),
        "rotary_pct": rope.fraction(rotated, sizes.head_dim),
        "rotary_emb_base": rope.rope_theta(settings),
        "rope_scaling": rope.rope_scaling(settings, sizes, stored, rotated),
    }

    def by_head() -> np.ndarray:
        """All queries are stored first, then keys, then values, and each head's three belong together."""
        return np.arange(3 * hidden).reshape(3, sizes.heads, -1).swapaxes(0, 1).flatten()

    outer = {
        "token_embd": table("gpt_neox.embed_in", sizes.tokens, hidden),
        "output_norm": layer_norm("gpt_neox.final_layer_norm", hidden),
        "output": head("embed_out", sizes.tokens, hidden),
    }
    layer = {
        "attn_norm": layer_norm("input_layernorm", hidden),
        "attn_qkv": replace(linear("attention.query_key_value", 3 * hidden, hidden), row_order=by_head),
        "attn_output": linear("attention.dense", hidden, hidden),
        "ffn_norm": layer_norm("post_attention_layernorm", hidden),
        "ffn_up": linear("mlp.dense_h_to_4h", width, hidden, "always"),
        "ffn_down": linear("mlp.dense_4h_to_h", hidden, width, "always"),
    }
    return Description(config, outer, lambda _: layer, layers="gpt_neox.layers")


def _conv1d(name: str, outputs: int, inputs: int) -> Module:
    return replace(linear(name, outputs, inputs, "always"), change="transposed")


def gpt2(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    require_plain_heads(settings, sizes)
    hidden, width = sizes.hidden, settings.count("feed_forward_length")
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": hidden,
        "n_inner": width,
        "n_layer": sizes.layers,
        "n_head": sizes.heads,
        "n_positions": sizes.positions,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": settings.number(EPSILON, most=1),
    }
    outer = {
        "token_embd": table("transformer.wte", sizes.tokens, hidden),
        "position_embd": table("transformer.wpe", sizes.positions, hidden),
        "output_norm": layer_norm("transformer.ln_f", hidden),
        "output": head("lm_head", sizes.tokens, hidden),
    }
    layer = {
        "attn_norm": layer_norm("ln_1", hidden),
        "attn_qkv": _conv1d("attn.c_attn", 3 * hidden, hidden),
        "attn_output": _conv1d("attn.c_proj", hidden, hidden),
        "ffn_norm": layer_norm("ln_2", hidden),
        "ffn_up": _conv1d("mlp.c_fc", width, hidden),
        "ffn_down": _conv1d("mlp.c_proj", hidden, width),
    }
    return Description(config, outer, lambda _: layer, layers="transformer.h")
