"""Gemma 4, whose sliding and global layers differ in their heads, and whose last layers may borrow KV."""

from collections.abc import Sequence
from dataclasses import replace

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common, gemma
from halfbyte.loaders.sources.gguf.architectures.architecture import Description, Fields
from halfbyte.loaders.sources.gguf.cursor import damaged
from halfbyte.loaders.sources.gguf.modules import Module, Modules, linear, rms_norm, table, unused, vector
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import KV_HEADS, MAX_HEAD_DIM, ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

STILL = 1e20  # a frequency that is divided by more than this does not turn
OLLAMA_EXPERT_SCALES = "ffn_gate_inp.per_expert_scale"


def gemma4(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    slides = common.sliding_layers(settings, sizes, period=6)
    if slides[-1]:
        raise settings.wrong(f"{common.WINDOW}_pattern", "false in the last layer")
    sliding, full = _sizes_by_kind(settings, sizes, slides)
    borrowers = settings.count("attention.shared_kv_layers", 0, least=0, most=sizes.layers - 1)
    first_borrower = sizes.layers - borrowers
    widths = _mlp_widths(settings, sizes, first_borrower)
    inputs = settings.count("embedding_length_per_layer_input", 0, least=0)
    experts = ExpertSizes.read(settings, sizes) if settings.get("expert_count", 0) else None
    own_globals = [index for index in range(first_borrower) if not slides[index]]
    keys_are_values = bool(own_globals) and not any(
        f"blk.{index}.{role}.weight" in stored for index in own_globals for role in ("attn_v", "attn_qkv")
    )
    global_sizes = {"head_dim": full.head_dim, "num_key_value_heads": full.kv_heads}
    config = {
        **common.model("gemma4_text", "Gemma4"),
        **gemma.gemma_fields(settings, sliding),
        "per_layer_config": {str(index): global_sizes for index, flag in enumerate(slides) if not flag},
        "rope_parameters": {
            "full_attention": _global_rope(settings, full, stored),
            "sliding_attention": gemma.local_rope(settings),
        },
        "sliding_window": settings.count(common.WINDOW),
        "layer_types": common.layer_types(slides),
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": borrowers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": inputs,
        "use_bidirectional_attention": None
        if inputs
        else "vision",  # a file does not say; E2B and E4B differ
        "vocab_size_per_layer_input": sizes.tokens,
        "final_logit_softcapping": settings.nonzero("final_logit_softcapping"),
        "enable_moe_block": bool(experts),
    }
    outer, each = common.outer(sizes), gemma.four_norms(sizes)
    each["layer_output_scale.weight"] = vector("layer_scalar", 1)
    if inputs:
        outer |= _input_tables(sizes, inputs)
        each |= _input_gate(sizes, inputs)
    if experts:
        config["num_experts"], config["top_k_experts"] = experts.count, experts.chosen
        config["moe_intermediate_size"] = experts.width
        each |= _routed(sizes, experts, stored)

    def layer(index: int) -> Modules:
        heads = sliding if slides[index] else full
        mixer = common.attention(heads) | common.qk_norms(heads)
        if index >= first_borrower:
            mixer |= {role: unused(mixer[role]) for role in ("attn_k", "attn_v", "attn_k_norm")}
        elif keys_are_values and not slides[index]:
            del mixer["attn_v"]
        return each | mixer | common.mlp(sizes, widths[index])

    return Description(config, outer, layer)


def _sizes_by_kind(settings: Settings, sizes: Sizes, slides: Sequence[bool]) -> tuple[Sizes, Sizes]:
    """The sizes of the sliding layers and of the global ones."""
    counts = settings.by_layer(KV_HEADS, sizes.layers, sizes.heads)
    kv_heads = dict(zip(slides, counts, strict=True))
    if not all(counts) or counts != [kv_heads[flag] for flag in slides]:
        raise settings.wrong(KV_HEADS, "one number for the sliding layers, and one for the others")
    head_dim = settings.count("attention.key_length_swa", sizes.head_dim, most=MAX_HEAD_DIM)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        settings.require(key, head_dim, f"the size of a sliding layer's head, {head_dim}")
    sliding = replace(sizes, head_dim=head_dim, kv_heads=kv_heads.get(True, sizes.kv_heads))
    return sliding, replace(sizes, kv_heads=kv_heads.get(False, sizes.kv_heads))


def _mlp_widths(settings: Settings, sizes: Sizes, first_borrower: int) -> list[int]:
    widths = settings.by_layer("feed_forward_length", sizes.layers)
    own, borrowing = set(widths[:first_borrower]), set(widths[first_borrower:])
    if len(own) > 1 or not widths[0] or borrowing not in (set(), own, {2 * widths[0]}):
        raise settings.wrong("feed_forward_length", "one width, which the layers that share KV may double")
    return widths


def _global_rope(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    """The first pairs turn as they would if all did. The file stills the rest with huge divisors."""
    rope.require_whole_heads(settings, sizes)
    for key in ("rope.scaling.factor", "rope.scale_linear"):
        if settings.nonzero(key):
            settings.require(key, 1, "1, since Gemma 4 is not scaled")
    divisors = stored.take_divisors(rope.DIVISORS, sizes.head_dim // 2)
    turning = divisors.count(1)
    if not turning or min(divisors[turning:], default=STILL) < STILL:
        raise damaged(stored.path, f"{rope.DIVISORS} is not ones and then huge numbers, as Gemma 4's is")
    return {
        "rope_type": "proportional",
        "rope_theta": rope.rope_theta(settings),
        "partial_rotary_factor": rope.fraction(2 * turning, sizes.head_dim),
    }


def _input_tables(sizes: Sizes, inputs: int) -> dict[str, Module]:
    width = sizes.layers * inputs
    return {
        "per_layer_token_embd": table("model.embed_tokens_per_layer", sizes.tokens, width),
        "per_layer_model_proj": linear("model.per_layer_model_projection", width, sizes.hidden),
        "per_layer_proj_norm": rms_norm("model.per_layer_projection_norm", inputs),
    }


def _input_gate(sizes: Sizes, inputs: int) -> dict[str, Module]:
    return {
        "inp_gate": linear("per_layer_input_gate", inputs, sizes.hidden),
        "proj": linear("per_layer_projection", sizes.hidden, inputs),
        "post_norm": rms_norm("post_per_layer_input_norm", sizes.hidden),
    }


def _routed(sizes: Sizes, experts: ExpertSizes, stored: StoredTensors) -> dict[str, Module]:
    expert_scales = (
        OLLAMA_EXPERT_SCALES if stored.in_any_layer(OLLAMA_EXPERT_SCALES) else "ffn_down_exps.scale"
    )
    return {
        # These two come first, so that they are not taken for the scales of linears.
        "ffn_gate_inp.scale": vector("router.scale", sizes.hidden),
        expert_scales: vector("router.per_expert_scale", experts.count),
        **common.routed(sizes, experts, "router.proj", "experts"),
        "pre_ffw_norm_2": rms_norm("pre_feedforward_layernorm_2", sizes.hidden),
        "post_ffw_norm_1": rms_norm("post_feedforward_layernorm_1", sizes.hidden),
        "post_ffw_norm_2": rms_norm("post_feedforward_layernorm_2", sizes.hidden),
    }
