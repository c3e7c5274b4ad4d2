"""Qwen3.5, dense or with experts, and Qwen3-Next: gated DeltaNet layers between gated attention.

A file keeps Qwen3-Next's projections apart, each in its own type. It is then Qwen3.5's mixture of experts.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description, Fields
from halfbyte.loaders.sources.gguf.modules import (
    Fusion,
    Module,
    Modules,
    convolution,
    linear,
    rms_norm,
    vector,
    with_ones_added,
)
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import MAX_HEAD_DIM, ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors


@dataclass(frozen=True, slots=True)
class DeltaSizes:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def read(cls, settings: Settings) -> Self:
        key_heads, value_heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
        if value_heads % key_heads:
            raise settings.wrong("ssm.time_step_rank", f"a multiple of the {key_heads} key heads")
        value_dim, rest = divmod(settings.count("ssm.inner_size"), value_heads)
        if rest:
            raise settings.wrong("ssm.inner_size", f"a multiple of the {value_heads} value heads")
        key_dim = settings.count("ssm.state_size", most=MAX_HEAD_DIM)
        return cls(key_heads, value_heads, key_dim, value_dim, settings.count("ssm.conv_kernel"))

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.values

    def head_order(self) -> np.ndarray:
        """Value heads are stored one for each key head in turn, and belong together by key head."""
        return np.arange(self.value_heads).reshape(-1, self.key_heads).T.flatten()

    def value_order(self) -> np.ndarray:
        return np.arange(self.values).reshape(self.value_heads, -1)[self.head_order()].flatten()

    def channel_order(self) -> np.ndarray:
        first_value = self.channels - self.values
        return np.append(np.arange(first_value), first_value + self.value_order())

    def fusions(self) -> dict[str, Fusion]:
        """Qwen3-Next's own matrices, in which key heads take turns. Early files keep both."""
        heads = self.value_heads // self.key_heads
        keys, values = ("attn_qkv", self.key_dim), heads * self.value_dim
        return {
            "ssm_in": Fusion((keys, keys, ("attn_qkv", values), ("attn_gate", values)), self.key_heads),
            "ssm_ba": Fusion((("ssm_beta", heads), ("ssm_alpha", heads)), self.key_heads),
        }


def dense(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    width = settings.count("feed_forward_length")
    config = common.model("qwen3_5_text", "Qwen3_5") | {"intermediate_size": width}
    return _hybrid(config, common.mlp(sizes, width), settings, sizes, stored, cycled=True)


def moe(settings: Settings, sizes: Sizes, stored: StoredTensors, *, cycled: bool = True) -> Description:
    # Ollama gives a Qwen3-Next that it converts this architecture's name, and leaves its heads in order.
    cycled = cycled and not stored.in_any_layer("ssm_ba.weight")
    settings.require("expert_weights_norm", True, "true in this architecture")
    experts = ExpertSizes.read(settings, sizes)
    shared = settings.count("expert_shared_feed_forward_length")
    config = {
        **common.model("qwen3_5_moe_text", "Qwen3_5Moe"),
        "moe_intermediate_size": experts.width,
        "shared_expert_intermediate_size": shared,
        "num_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
    }
    feed_forward = {
        **common.routed(sizes, experts),
        **common.mlp(sizes, shared, "mlp.shared_expert", suffix="_shexp"),
        "ffn_gate_inp_shexp": linear("mlp.shared_expert_gate", 1, sizes.hidden),
    }
    return _hybrid(config, feed_forward, settings, sizes, stored, cycled=cycled)


def qwen3_next(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    return moe(settings, sizes, stored, cycled=False)


def _hybrid(
    config: Fields,
    feed_forward: Modules,
    settings: Settings,
    sizes: Sizes,
    stored: StoredTensors,
    *,
    cycled: bool,
) -> Description:
    """`cycled` says whether the architecture's converter reorders the value heads."""
    delta, recurs = DeltaSizes.read(settings), _recurrent_layers(settings, sizes)
    config = config | {
        **common.decoder_fields(settings, sizes, stored),
        "rope_parameters": rope.part_of_heads(settings, sizes, stored) | rope.grid_sections(settings),
        "layer_types": common.layer_types(recurs, "linear_attention"),
        "linear_conv_kernel_dim": delta.taps,
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.key_dim,
        "linear_value_head_dim": delta.value_dim,
    }
    recurrent = _delta_net(sizes, delta, stored)
    if settings.flag("ssm.v_head_reordered", cycled) and 1 < delta.key_heads < delta.value_heads:
        outputs = (stored.entry(f"blk.{index}.ssm_out.weight") for index, flag in enumerate(recurs) if flag)
        if any(delta.value_dim % entry.type.block_values for entry in outputs):
            config["linear_value_heads_cycled"] = True  # a block of ssm_out spans heads, so they cannot move
        else:
            recurrent = _with_heads_restored(recurrent, delta)
    attention = common.attention(sizes) | with_ones_added(common.qk_norms(sizes))
    attention["attn_q"] = linear("self_attn.q_proj", 2 * sizes.queries, sizes.hidden)  # with its gate
    each = {**with_ones_added(common.norms(sizes, "post_attention_norm")), **feed_forward}
    return Description(
        config,
        with_ones_added(common.outer(sizes)),
        lambda index: each | (recurrent if recurs[index] else attention),
        fusions=delta.fusions(),
        draft=_draft_head(sizes, each | attention),
    )


def _draft_head(sizes: Sizes, layer: Modules) -> dict[str, Module]:
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
    return {
        "nextn.eh_proj": linear("mtp.fc", sizes.hidden, 2 * sizes.hidden),
        **{
            f"nextn.{role}": replace(rms_norm(f"mtp.{name}", sizes.hidden), change="plus_one")
            for role, name in norms.items()
        },
        **{role: replace(module, name=f"mtp.layers.0.{module.name}") for role, module in layer.items()},
    }


def _recurrent_layers(settings: Settings, sizes: Sizes) -> list[bool]:
    """A file lists them, or gives them no KV heads as Ollama does, or has only the period."""
    period, listed = settings.count("full_attention_interval", 4), common.layers_without_kv(settings, sizes)
    usual = listed if any(listed) else [(index + 1) % period > 0 for index in range(sizes.layers)]
    flags = settings.by_layer("attention.recurrent_layers", sizes.layers, usual, spare=sizes.draft_layers)
    return [bool(flag) for flag in flags]


def _delta_net(sizes: Sizes, delta: DeltaSizes, stored: StoredTensors) -> dict[str, Module]:
    hidden, heads = sizes.hidden, delta.value_heads
    return {
        "attn_qkv": linear("linear_attn.in_proj_qkv", delta.channels, hidden),
        "attn_gate": linear("linear_attn.in_proj_z", delta.values, hidden),
        "ssm_beta": linear("linear_attn.in_proj_b", heads, hidden),
        "ssm_alpha": linear("linear_attn.in_proj_a", heads, hidden),
        "ssm_conv1d": convolution("linear_attn.conv1d", delta.channels, delta.taps),
        "ssm_a": replace(vector("linear_attn.A_log", heads), change="negative_exp"),
        stored.spelling("ssm_dt.bias", "ssm_dt"): vector("linear_attn.dt_bias", heads),  # or Ollama's
        "ssm_norm": rms_norm("linear_attn.norm", delta.value_dim),
        "ssm_out": linear("linear_attn.out_proj", hidden, delta.values),
    }


def _with_heads_restored(modules: Modules, delta: DeltaSizes) -> dict[str, Module]:
    orders = {
        "attn_qkv": delta.channel_order,
        "ssm_conv1d": delta.channel_order,
        "attn_gate": delta.value_order,
        **dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt.bias", "ssm_dt"), delta.head_order),
    }
    restored = {role: replace(module, row_order=orders.get(role)) for role, module in modules.items()}
    return restored | {"ssm_out": replace(modules["ssm_out"], column_order=delta.head_order)}
