"""A model's spec as the keys under its architecture's name.

A key is stated only where llama.cpp reads it, windows aside. `read_back.py` then finds what was lost.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from halfbyte.loaders.blocks import DeltaNet, MixtureOfExperts, Mlp, SelfAttention, ShortConvolution
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.sources.gguf.architectures.common import EPSILON, SIGMOID, WINDOW
from halfbyte.loaders.sources.gguf.sizes import KV_HEADS
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.convert.gguf.architectures import TARGETS, unwritable
from halfbyte.modules.convert.gguf.rope import TRAINED, describe_rope, theta_of

Keys = dict[str, Any]  # an int is written in 32 bits, and so is a float
Kind = TypeVar("Kind")

PATTERN = f"{WINDOW}_pattern"


@dataclass(frozen=True, slots=True)
class FileSettings:
    architecture: str
    keys: Keys  # without the architecture's name
    divisors: dict[str, list[float]]  # the rotary tensors


def file_settings(checkpoint: NativeCheckpoint, architecture: str) -> FileSettings:
    spec, mixers = checkpoint.spec, blocks_of(checkpoint.spec, SelfAttention)
    if not mixers:
        raise unwritable(checkpoint, "none of its layers has attention")
    slides = _sliding_layers(spec, architecture)
    # The layers that see every token state the heads and the rotation, and the others how they differ.
    by_kind = {flag: layer.mixer for flag, layer in zip(slides, spec.layers, strict=True)}
    full = by_kind.get(False) if architecture in ("gemma3", "gemma4") else None
    main = full if isinstance(full, SelfAttention) else mixers[0]
    keys = (
        _sizes(spec, main, architecture) | _windows(spec, slides, architecture) | _experts(spec, architecture)
    )
    divisors: dict[str, list[float]] = {}
    if main.rotary:
        rope_keys, divisors = describe_rope(main.rotary, spec.long_rotary, architecture)
        keys |= rope_keys
    if divisors and not TARGETS[architecture].takes_divisors:
        raise unwritable(
            checkpoint, f"llama.cpp scales the rotation of {architecture} only linearly or by YaRN"
        )
    local = by_kind.get(True, main)
    assert isinstance(local, SelfAttention)
    keys |= _recurrence(spec) | _own_keys(checkpoint, architecture, main, local)
    return FileSettings(architecture, keys, divisors)


def blocks_of(spec: DecoderSpec, kind: type[Kind]) -> list[Kind]:
    return [block for block in spec.blocks if isinstance(block, kind)]


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _sizes(spec: DecoderSpec, main: SelfAttention, architecture: str) -> Keys:
    absent = 0 if blocks_of(spec, ShortConvolution) else main.num_key_value_heads
    kv_heads = [
        layer.mixer.num_key_value_heads if isinstance(layer.mixer, SelfAttention) else absent
        for layer in spec.layers
    ]
    dense = [block.intermediate_size for block in blocks_of(spec, Mlp)]
    sparse = blocks_of(spec, MixtureOfExperts)
    if architecture == "gemma4":
        dense = dense or [block.shared.intermediate_size for block in sparse if block.shared]
    return {
        "block_count": len(spec.layers),
        "context_length": spec.max_position_embeddings,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": _one_or_each(dense or [sparse[0].intermediate_size]),
        "attention.head_count": main.num_attention_heads,
        KV_HEADS: _one_or_each(kv_heads),
        "attention.key_length": main.head_dim,
        "attention.value_length": main.head_dim,
        EPSILON if spec.norm_kind == "rms" else "attention.layer_norm_epsilon": spec.norm_eps,
    }


def _usual_pattern(spec: DecoderSpec, architecture: str) -> list[bool]:
    period = TARGETS[architecture].window_period
    return [not period or (index + 1) % period > 0 for index in range(len(spec.layers))]


def _sliding_layers(spec: DecoderSpec, architecture: str) -> list[bool]:
    """A window that no context outgrows is not in the spec, but Gemma's such layers still differ."""
    mixers = [layer.mixer for layer in spec.layers]
    if architecture == "gemma4":
        return [isinstance(mixer, SelfAttention) and mixer.both_ways for mixer in mixers]
    slides = [isinstance(mixer, SelfAttention) and bool(mixer.sliding_window) for mixer in mixers]
    return (
        _usual_pattern(spec, architecture)
        if len(set(mixers)) > 1 and architecture == "gemma3" and not any(slides)
        else slides
    )


def _windows(spec: DecoderSpec, slides: list[bool], architecture: str) -> Keys:
    window = max(mixer.sliding_window or 0 for mixer in blocks_of(spec, SelfAttention))
    if not any(slides) and not TARGETS[architecture].window_period:
        return {WINDOW: 0} if architecture == "phi3" else {}
    is_usual = slides == _usual_pattern(spec, architecture) and architecture != "gemma4"
    return {WINDOW: window or spec.max_position_embeddings} | ({} if is_usual else {PATTERN: slides})


def _experts(spec: DecoderSpec, architecture: str) -> Keys:
    if not (sparse := blocks_of(spec, MixtureOfExperts)):
        return {}
    block = sparse[0]
    keys: Keys = {"expert_count": block.num_experts, "expert_used_count": block.num_experts_per_tok}
    shared = block.shared.intermediate_size if block.shared else 0
    if architecture not in ("llama", "granitemoe"):
        keys["expert_feed_forward_length"] = block.intermediate_size
    if block.shared_gate:
        keys["expert_shared_feed_forward_length"] = shared
    if block.scoring == "sigmoid":
        keys |= {"expert_gating_func": SIGMOID, "leading_dense_block_count": len(spec.layers) - len(sparse)}
    if architecture == "glm4moe":
        keys["expert_shared_count"] = shared // block.intermediate_size
        keys |= {"expert_weights_scale": block.scale, "expert_weights_norm": block.normalize}
        if block.chosen_groups < block.groups:
            keys |= {"expert_group_count": block.groups, "expert_group_used_count": block.chosen_groups}
    return keys


def delta_net_keys(delta: DeltaNet) -> Keys:
    return {
        "ssm.conv_kernel": delta.taps,
        "ssm.state_size": delta.key_dim,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_dim,
    }


def _recurrence(spec: DecoderSpec) -> Keys:
    if convolutions := blocks_of(spec, ShortConvolution):
        return {"shortconv.l_cache": convolutions[0].taps}
    if not (deltas := blocks_of(spec, DeltaNet)):
        return {}
    recurs = [isinstance(layer.mixer, DeltaNet) for layer in spec.layers]
    return {
        **delta_net_keys(deltas[0]),
        "attention.recurrent_layers": recurs,
        "full_attention_interval": recurs.index(False) + 1,  # for the programs that predate the list
    }


def _own_keys(
    checkpoint: NativeCheckpoint, architecture: str, main: SelfAttention, local: SelfAttention
) -> Keys:
    spec, config = checkpoint.spec, checkpoint.source.config
    match architecture:
        case "gptneox":
            return {"use_parallel_residual": spec.parallel_residual}
        case "granite" | "granitemoe":
            residual = config.number("residual_multiplier", 1.0)  # the spec has it folded into the others
            return {
                EPSILON: spec.norm_eps * residual**2,
                "attention.scale": main.scale,
                "embedding_scale": spec.embedding_scale * residual,
                "residual_scale": residual,
                "logit_scale": 1 / spec.logit_scale,
            }
        case "mistral3" if main.query_growth:
            return {"attention.temperature_scale": main.query_growth.rate, TRAINED: main.query_growth.period}
        case "qwen3vl" | "qwen3vlmoe":  # for the model's mmproj; llama.cpp aborts if the last layer is one
            layers = len(config.section("vision_config").items("deepstack_visual_indexes"))
            return {"n_deepstack_layers": layers} if 0 < layers < len(spec.layers) else {}
        case "gemma2":
            if not (main.softcap and spec.logit_cap):
                raise unwritable(checkpoint, "llama.cpp caps the scores and logits of every gemma2")
            return {"attn_logit_softcapping": main.softcap, "final_logit_softcapping": spec.logit_cap}
        case "gemma3" | "gemma4":
            assert local.rotary
            keys = {
                "rope.freq_base_swa": theta_of(local.rotary),
                "final_logit_softcapping": spec.logit_cap or 0.0,
            }
            return keys | (_gemma4_keys(checkpoint, local) if architecture == "gemma4" else {})
    return {}


def _gemma4_keys(checkpoint: NativeCheckpoint, local: SelfAttention) -> Keys:
    spec, mixers = checkpoint.spec, blocks_of(checkpoint.spec, SelfAttention)
    own = [mixer for mixer in mixers if not mixer.borrows]
    lenders = {mixer.both_ways: index for index, mixer in enumerate(own) if mixer.lends}
    if len(own) < 2 or any(index != len(own) - 1 - slides for slides, index in lenders.items()):
        raise unwritable(
            checkpoint,
            "llama.cpp needs the layers with KV of their own to end with a sliding and a global one",
        )
    return {
        "attention.shared_kv_layers": len(mixers) - len(own),
        "embedding_length_per_layer_input": spec.layer_input.width if spec.layer_input else 0,
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
            local.head_dim,
        ),
    }
