"""The config fields and the modules that most architectures share with LLaMA."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfbyte.loaders.sources.gguf.architectures.architecture import Fields
from halfbyte.loaders.sources.gguf.modules import Module, head, linear, rms_norm, table
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import KV_HEADS, ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

EPSILON = "attention.layer_norm_rms_epsilon"
WINDOW = "attention.sliding_window"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SIGMOID = 2  # as expert_gating_func


def model(model_type: str, class_prefix: str) -> Fields:
    return {"model_type": model_type, "architectures": [f"{class_prefix}ForCausalLM"]}


def size_fields(sizes: Sizes) -> Fields:
    return {
        "hidden_size": sizes.hidden,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "max_position_embeddings": sizes.positions,
    }


def decoder_fields(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    return {
        **size_fields(sizes),
        "hidden_act": "silu",
        "rms_norm_eps": settings.number(EPSILON, most=1),
        "attention_bias": stored.in_any_layer("attn_q.bias", "attn_qkv.bias"),
    }


def sliding_layers(settings: Settings, sizes: Sizes, period: int = 0) -> list[bool]:
    """A file has a flag for each layer, or a period, whose last layer does not slide. With 0, all do."""
    key = f"{WINDOW}_pattern"
    pattern = settings.get(key, period)
    if isinstance(pattern, bool):
        pattern = [pattern] * sizes.layers
    elif not isinstance(pattern, list):
        period = settings.count(key, period, least=0)
        pattern = [not period or (index + 1) % period > 0 for index in range(sizes.layers)]
    if len(pattern) != sizes.layers or not set(pattern) <= {True, False}:
        raise settings.wrong(key, f"true or false for each of {sizes.layers} layers")
    return list(pattern)


def layer_types(flags: Sequence[bool], flagged: str = "sliding_attention") -> list[str]:
    return [flagged if flag else "full_attention" for flag in flags]


def layers_without_kv(settings: Settings, sizes: Sizes) -> list[bool]:
    """Which layers of a hybrid have no KV heads. The others must all have as many."""
    counts = settings.by_layer(KV_HEADS, sizes.layers, sizes.heads, spare=sizes.draft_layers)
    if not set(counts) <= {0, sizes.kv_heads}:
        raise settings.wrong(KV_HEADS, "the same in every layer that attends")
    return [not count for count in counts]


def require_sigmoid(settings: Settings) -> None:
    if settings.get("expert_gating_func", 0):
        settings.require("expert_gating_func", SIGMOID, f"{SIGMOID}, the sigmoid")


def outer(sizes: Sizes) -> dict[str, Module]:
    return {
        "token_embd": table("model.embed_tokens", sizes.tokens, sizes.hidden),
        "output_norm": rms_norm("model.norm", sizes.hidden),
        "output": head("lm_head", sizes.tokens, sizes.hidden),
    }


def norms(sizes: Sizes, second: str = "ffn_norm") -> dict[str, Module]:
    """The norms before a layer's mixer and its feed-forward, which some architectures name otherwise."""
    return {
        "attn_norm": rms_norm("input_layernorm", sizes.hidden),
        second: rms_norm("post_attention_layernorm", sizes.hidden),
    }


def attention(sizes: Sizes) -> dict[str, Module]:
    return {
        "attn_q": linear("self_attn.q_proj", sizes.queries, sizes.hidden),
        "attn_k": linear("self_attn.k_proj", sizes.keys, sizes.hidden),
        "attn_v": linear("self_attn.v_proj", sizes.keys, sizes.hidden),
        "attn_output": linear("self_attn.o_proj", sizes.hidden, sizes.queries),
    }


def paired_attention(sizes: Sizes) -> dict[str, Module]:
    """Attention whose rows that rotate together are stored side by side, and belong half a head apart."""

    def paired(module: Module) -> Module:
        def order() -> np.ndarray:
            return np.arange(module.shape[0]).reshape(-1, sizes.head_dim // 2, 2).swapaxes(1, 2).flatten()

        return replace(module, row_order=order)

    modules = attention(sizes)
    return modules | {role: paired(modules[role]) for role in ("attn_q", "attn_k")}


def qk_norms(sizes: Sizes, suffix: str = "norm") -> dict[str, Module]:
    return {f"attn_{part}_norm": rms_norm(f"self_attn.{part}_{suffix}", sizes.head_dim) for part in "qk"}


def mlp(
    sizes: Sizes, width: int, prefix: str = "mlp", names: Sequence[str] = PROJECTIONS, *, suffix: str = ""
) -> dict[str, Module]:
    """A gated feed-forward. `suffix` ends the file's names."""
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return {
        f"ffn_gate{suffix}": linear(gate, width, sizes.hidden),
        f"ffn_up{suffix}": linear(up, width, sizes.hidden),
        f"ffn_down{suffix}": linear(down, sizes.hidden, width),
    }


def fused_mlp(sizes: Sizes, width: int) -> dict[str, Module]:
    """A gated feed-forward whose ffn_up holds the gate's rows first."""
    return {
        "ffn_up": linear("mlp.gate_up_proj", 2 * width, sizes.hidden),
        "ffn_down": linear("mlp.down_proj", sizes.hidden, width),
    }


def routed(
    sizes: Sizes,
    experts: ExpertSizes,
    router: str = "mlp.gate",
    prefix: str = "mlp.experts",
    names: Sequence[str] = PROJECTIONS,
) -> dict[str, Module]:
    """A router and its stacked experts."""
    one = mlp(sizes, experts.width, prefix + ".{}", names, suffix="_exps")
    stacks = {role: replace(module, experts=experts.count) for role, module in one.items()}
    return {"ffn_gate_inp": linear(router, experts.count, sizes.hidden), **stacks}
