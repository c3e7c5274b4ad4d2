"""Which of llama.cpp's architectures a model is, and what llama.cpp can load in each."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from halfbyte.loaders.blocks import MixtureOfExperts, SelfAttention
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.modules.convert.output import ConvertError

QKV = ("attn_q", "attn_k", "attn_v", "attn_qkv")
DENSE = (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """Modules go by the file's names. A bias that the reader's description always has is not listed."""

    biases: tuple[str, ...] = QKV  # the modules that may have one
    needed_biases: tuple[str, ...] = ()  # those that must, so that zeros stand in
    needs_head: bool = False  # even if it is tied
    takes_head: bool = True
    takes_divisors: bool = False  # tensors that divide each rotary frequency
    window_period: int | None = None  # of a file that states no pattern; None if windows are not applied
    fused: tuple[str, ...] = ()  # the reader's fusions that are written in place of their parts


LLAMA = Target(biases=DENSE, takes_divisors=True)
TARGETS: Mapping[str, Target] = MappingProxyType(
    {
        **dict.fromkeys(("llama", "mistral3", "granite", "granitemoe"), LLAMA),
        **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "smollm3"), Target()),
        **dict.fromkeys(("glm4", "glm4moe", "lfm2", "lfm2moe"), Target()),
        **dict.fromkeys(("qwen35", "qwen35moe"), Target(biases=())),
        "qwen2": Target(biases=(*QKV, "output")),
        "qwen3next": Target(biases=(), fused=("ssm_ba",)),
        "phi3": Target(takes_divisors=True),
        "gemma2": Target(takes_head=False, window_period=2),
        "gemma3": Target(window_period=6),
        "gemma4": Target(biases=(), takes_divisors=True, window_period=6, fused=("ffn_gate_up_exps",)),
        "gpt-oss": Target(needed_biases=("attn_output",), needs_head=True, window_period=2),
        "gptneox": Target(needed_biases=("attn_qkv", "attn_output"), needs_head=True),
        "gpt2": Target(biases=("output",)),
    }
)
# By a spec's family: the architecture without experts, and with them.
OF_FAMILY = MappingProxyType(
    {
        **{name: (name, name) for name in ("gemma2", "gemma3", "gemma4", "glm4", "gpt2", "gptneox")},
        **{name: (name, name) for name in ("llama", "phi3", "smollm3")},
        "glm4_moe": ("glm4moe", "glm4moe"),
        "gpt_oss": ("gpt-oss", "gpt-oss"),
        "granite": ("granite", "granitemoe"),
        "lfm2": ("lfm2", "lfm2moe"),
        "mistral3": ("llama", "llama"),
        "mixtral": ("llama", "llama"),
        "qwen3_5": ("qwen35", "qwen35moe"),
        "qwen3_moe": ("qwen3moe", "qwen3moe"),
        "qwen3_vl": ("qwen3vl", "qwen3vlmoe"),
    }
)
OF_MODEL_TYPE = MappingProxyType(
    {"qwen2": "qwen2", "qwen3": "qwen3", "qwen3_next": "qwen3next", "ministral3": "mistral3"}
)


def architecture_of(checkpoint: NativeCheckpoint, stated: str | None) -> str:
    """The value of general.architecture. `stated` is the source's own, if that is a GGUF."""
    spec, mixer = checkpoint.spec, checkpoint.spec.layers[0].mixer
    if stated and stated in TARGETS:
        return stated
    if spec.family not in OF_FAMILY:
        raise unwritable(checkpoint, f"llama.cpp does not run {checkpoint.model_type} models")
    if isinstance(mixer, SelfAttention) and mixer.query_growth:
        return "mistral3"
    has_experts = any(isinstance(block, MixtureOfExperts) for block in spec.blocks)
    return OF_MODEL_TYPE.get(checkpoint.model_type) or OF_FAMILY[spec.family][has_experts]


def unwritable(checkpoint: NativeCheckpoint, reason: str) -> ConvertError:
    return ConvertError(
        f"{checkpoint.name} cannot be written as a GGUF: {reason}; use the GPTQ format instead"
    )
