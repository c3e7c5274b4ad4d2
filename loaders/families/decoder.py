"""What LLaMA's descendants have in common: their config fields, and their tensors' names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from halfbyte.loaders.blocks import Block, Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import BlockNames, Layout, Stacks, activation, even_share, layer_count
from halfbyte.loaders.families.rope import read_rotary
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

FULL, SLIDING = "full_attention", "sliding_attention"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MAX_EXPERTS = 4096  # the widest models have 512


def mlp_names(module: str, parts: Sequence[str] = PROJECTIONS) -> dict[str, str]:
    """`parts` are the gate's, up's and down's."""
    return {role: f"{module}.{part}" for role, part in zip(("gate", "up", "down"), parts, strict=True)}


def expert_names(module: str, parts: Sequence[str] = PROJECTIONS) -> dict[str, str]:
    return {f"expert_{role}": name for role, name in mlp_names(module + ".{}", parts).items()}


def stacked(module: str) -> Stacks:
    """As transformers 5 holds experts."""
    return Stacks(f"{module}.gate_up_proj", f"{module}.down_proj")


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
MLP = BlockNames(norm="post_attention_layernorm", linears=mlp_names("mlp"))
FUSED_MLP = replace(
    MLP,
    linears=mlp_names("mlp", ("gate_up_proj", "gate_up_proj", "down_proj")),
    alternatives=(MLP.linears,),
)
EXPERTS = BlockNames(
    norm=MLP.norm,
    linears={"router": "mlp.gate", **expert_names("mlp.experts")},
    stacks=(stacked("mlp.experts"),),
)


def read_attention(config: Config, default_fraction: float | None = None) -> tuple[SelfAttention, int]:
    """Attention over all earlier tokens, and the positions that its rotation is good for."""
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", max(1, config.count("hidden_size") // heads))
    if "num_key_value_heads" in config:
        even_share(config, heads, "num_key_value_heads")
    positions = config.count("max_position_embeddings")
    rotary, positions = read_rotary(config, head_dim, positions, default_fraction)
    attention = SelfAttention(
        num_attention_heads=heads,
        num_key_value_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        rotary=rotary,
    )
    return attention, positions


def read_window(config: Config, positions: int) -> int | None:
    """The sliding window, if there is one that a context can outgrow."""
    window = config.count("sliding_window", positions)
    return window if window < positions else None


def read_mlp(config: Config, key: str = "intermediate_size", activation_key: str = "hidden_act") -> Mlp:
    return Mlp(config.count(key), activation(config, activation_key, "silu"), gated=True)


def read_expert_counts(
    config: Config, *keys: str, chosen_key: str = "num_experts_per_tok"
) -> tuple[int, int]:
    """How many experts a layer has, by any of `keys`, and how many a token chooses."""
    experts, chosen = config.count(config.spelling(*keys)), config.count(chosen_key)
    if experts > MAX_EXPERTS:
        raise config.wrong(config.spelling(*keys), f"at most {MAX_EXPERTS}")
    if chosen > experts:
        raise config.wrong(chosen_key, f"at most the number of experts, {experts}")
    return experts, chosen


def layer_kinds(config: Config, usual: str, period: int = 1) -> list[str]:
    """Each layer's kind: `usual` or full attention, which by default is the last of each `period`."""
    layers = layer_count(config)
    kinds = config.items("layer_types") or [
        usual if (index + 1) % period else FULL for index in range(layers)
    ]
    if len(kinds) != layers:
        raise config.wrong("layer_types", f"a list of {layers} kinds")
    if any(kind not in (usual, FULL) for kind in kinds):
        raise config.unsupported("layer_types", f"{usual} or {FULL} for each layer")
    return kinds


def decoder_spec(config: Config, family: str, layers: Iterable[LayerSpec], positions: int) -> DecoderSpec:
    return DecoderSpec(
        family=family,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        layers=tuple(layers),
        max_position_embeddings=positions,
        norm_kind="rms",
        norm_eps=config.number("rms_norm_eps", 1e-6),
    )


def decoder_layout(
    config: Config, blocks: Mapping[type[Block], BlockNames] | None = None, *, norms_less_one: bool = False
) -> Layout:
    """`blocks` are those that LLaMA lacks or names otherwise. Some families store norms' weights less one."""
    return Layout(
        base="model.",
        tokens="embed_tokens",
        layers="layers",
        blocks={SelfAttention: ATTENTION, Mlp: MLP, **(blocks or {})},
        final_norm="norm",
        tied=config.flag("tie_word_embeddings", False),
        norm_offset=1.0 if norms_less_one else 0.0,
    )
