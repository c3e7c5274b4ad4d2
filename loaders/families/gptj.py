"""GPT-J: one norm feeds both attention and the MLP, and neighbouring dimensions rotate together."""

from dataclasses import replace

from halfbyte.kernels.ops import Rotary
from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import BlockNames, Family, Layout
from halfbyte.loaders.families.gpt2 import gpt_attention, gpt_spec
from halfbyte.loaders.families.rope import frequencies
from halfbyte.loaders.spec import DecoderSpec

ATTENTION = BlockNames(
    norm="ln_1",
    linears={"query": "attn.q_proj", "key": "attn.k_proj", "value": "attn.v_proj", "output": "attn.out_proj"},
)
MLP = BlockNames(norm="ln_1", linears={"up": "mlp.fc_in", "down": "mlp.fc_out"})


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, dimensions = gpt_attention(config), config.count("rotary_dim", 64)
    if dimensions % 2 or dimensions > attention.head_dim:
        raise config.wrong("rotary_dim", f"an even number up to {attention.head_dim}")
    rotary = Rotary(tuple(frequencies(dimensions).tolist()), interleaved=True)
    spec = gpt_spec(config, "gptj", 2048, lambda _: replace(attention, rotary=rotary))
    layout = Layout(
        base="transformer.",
        tokens="wte",
        layers="h",
        blocks={SelfAttention: ATTENTION, Mlp: MLP},
        biased_role="up",
        final_norm="ln_f",
        tied=config.flag("tie_word_embeddings", False),
    )
    return replace(spec, parallel_residual=True), layout


FAMILY = Family("gptj", ("gptj",), describe, falls_back=False)
