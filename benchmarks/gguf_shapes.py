"""A shape in a GGUF's words: its architecture, its settings and its tensors' sizes."""

from dataclasses import dataclass, replace
from typing import Any

from halfbyte.loaders.blocks import Block, DeltaNet, MixtureOfExperts, Mlp, SelfAttention
from halfbyte.loaders.random_weights import is_tied, shape_spec
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.convert.gguf.settings import delta_net_keys

Sizes = dict[str, tuple[int, ...]]  # by a tensor's whole name, with its inputs last
LEAST_CONTEXT = 32768  # for timing decode after 32,000 tokens

# By our family: the architecture, and the settings that a spec does not keep in a file's terms.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "qwen3_moe": ("qwen3moe", {"rope.freq_base": 1e6}),
    "qwen3_5": (
        "qwen35",
        {"rope.freq_base": 1e7, "rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 4},
    ),
    "gemma3": ("gemma3", {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
    "gpt_oss": (
        "gpt-oss",
        {
            "rope.freq_base": 150000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
    ),
}
# The norms of the residual stream in a layer, after attn_norm.
LATER_NORMS = {
    "qwen35": ("post_attention_norm",),
    "gpt-oss": ("post_attention_norm",),
    "gemma3": ("post_attention_norm", "ffn_norm", "post_ffw_norm"),
}


@dataclass(frozen=True, slots=True)
class GgufShape:
    spec: DecoderSpec
    architecture: str
    settings: dict[str, Any]
    sizes: Sizes


def gguf_shape(name: str, layers: int | None = None) -> GgufShape:
    """With all of its layers, or only the first `layers`."""
    spec = shape_spec(name)
    return shape_of(replace(spec, layers=spec.layers[:layers]), is_tied(name))


def shape_of(spec: DecoderSpec, tied: bool) -> GgufShape:
    architecture, stated = ARCHITECTURES[spec.family]
    hidden, table = spec.hidden_size, (spec.vocab_size, spec.hidden_size)
    settings = {
        "block_count": len(spec.layers),
        "context_length": max(spec.max_position_embeddings, LEAST_CONTEXT),
        "embedding_length": hidden,
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
        **stated,
    }
    sizes: Sizes = {"token_embd.weight": table, "output_norm.weight": (hidden,)}
    sizes |= {} if tied else {"output.weight": table}
    norms = "attn_norm", *LATER_NORMS.get(architecture, ("ffn_norm",))
    for index, layer in enumerate(spec.layers):
        own: Sizes = {f"{norm}.weight": (hidden,) for norm in norms}
        for block in layer:
            settings |= _settings(block)
            matrices = _matrices(block, hidden)
            own |= {f"{name}.weight": size for name, size in matrices.items()} | _others(block)
            if architecture == "gpt-oss":
                own |= {f"{name}.bias": size[:-1] for name, size in matrices.items()}
        sizes |= {f"blk.{index}.{name}": size for name, size in own.items()}
    return GgufShape(spec, architecture, settings, sizes)


def _settings(block: Block) -> dict[str, Any]:
    match block:
        case SelfAttention(rotary=rotary) if rotary:
            return {
                "attention.head_count": block.num_attention_heads,
                "attention.head_count_kv": block.num_key_value_heads,
                "attention.key_length": block.head_dim,
                "attention.value_length": block.head_dim,
                "rope.dimension_count": 2 * len(rotary.frequencies),
                **({"attention.sliding_window": block.sliding_window} if block.sliding_window else {}),
            }
        case DeltaNet():
            return delta_net_keys(block)
        case Mlp():
            return {"feed_forward_length": block.intermediate_size}
        case MixtureOfExperts():
            return {
                "feed_forward_length": block.intermediate_size,
                "expert_feed_forward_length": block.intermediate_size,
                "expert_count": block.num_experts,
                "expert_used_count": block.num_experts_per_tok,
            }
    raise ValueError(f"no shape's GGUF has a {type(block).__name__}")


def _matrices(block: Block, hidden: int) -> Sizes:
    """Qwen3.5's are not merged, since ik_llama.cpp reads them only apart."""
    own = {**block.linear_shapes(hidden), **block.small_shapes(hidden)}
    match block:
        case SelfAttention():
            query = own["query"][0] * (1 + block.gated), hidden
            return {
                "attn_q": query,
                "attn_k": own["key"],
                "attn_v": own["value"],
                "attn_output": own["output"],
            }
        case DeltaNet():
            names = {"attn_gate": "gate", "ssm_beta": "write", "ssm_alpha": "forget", "ssm_out": "output"}
            return {"attn_qkv": (block.convolved_width, hidden)} | {name: own[names[name]] for name in names}
        case MixtureOfExperts():
            parts = ("gate", "up", "down")
            stacks = {f"ffn_{part}_exps": (block.num_experts, *own[f"expert_{part}.0"]) for part in parts}
            return {"ffn_gate_inp": own["router"], **stacks}
    return {f"ffn_{role}": size for role, size in own.items()}


def _others(block: Block) -> Sizes:
    match block:
        case SelfAttention():
            sizes = {f"attn_{part}_norm.weight": (block.head_dim,) for part in "qk" if block.qk_norm}
            return {**sizes, **({"attn_sinks.weight": (block.num_attention_heads,)} if block.sinks else {})}
        case DeltaNet():
            return {
                "ssm_conv1d.weight": (block.convolved_width, block.taps),
                "ssm_a": (block.value_heads,),
                "ssm_dt.bias": (block.value_heads,),
                "ssm_norm.weight": (block.value_dim,),
            }
    return {}
