"""A model's other forms: fused, early, or Ollama's. Each is made from llama.cpp's file."""

import re
from functools import partial

import numpy as np
import pytest
import torch

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.sources.gguf.model import read_model
from halfbyte.loaders.sources.gguf_source import GgufSource
from tests.gguf_writer import Contents, Stored, encode
from tests.loaders.gguf.damage import refusal
from tests.loaders.gguf.fixtures import CASES

ONES = np.ones((2, 2), np.float16)


def read(name, settings=None):
    """A fixture with other settings, of which None removes one."""
    contents = Contents.read(CASES[name].path)
    prefix = contents.metadata["general.architecture"]
    metadata = contents.metadata | {f"{prefix}.{key}": value for key, value in (settings or {}).items()}
    contents.metadata = {key: value for key, value in metadata.items() if value is not None}
    return contents


def rename(names, contents):
    for old, new in names.items():
        assert any(old in name for name in contents.tensors)
        contents.tensors = {name.replace(old, new): one for name, one in contents.tensors.items()}


def fuse(fused, parts, contents, turns=1):
    """Joins the parts' rows in every layer that has them all, each part cut into `turns`."""
    firsts = [name for name in contents.tensors if f".{parts[0]}." in name]
    assert firsts
    for first in firsts:
        stored = [contents.tensors.pop(first.replace(parts[0], part)) for part in parts]
        axis = int("_exps" in fused)
        cut = [np.split(one.data, turns, axis) for one in stored]
        rows = np.concatenate([part[turn] for turn in range(turns) for part in cut], axis)
        contents.tensors[first.replace(parts[0], fused)] = Stored(rows, stored[0].type)


def unstack(contents):
    for name in [name for name in contents.tensors if "_exps" in name]:
        for index, values in enumerate(contents.tensors.pop(name).data):
            contents.tensors[name.replace("_exps", f".{index}")] = values


def add_towers(contents):
    towers = ("v", "a", "mm", "mtp", "model.vision_tower")
    contents.tensors |= {f"{tower}.blk.0.weight": ONES for tower in towers}


def add_unused_keys(contents):
    """The layers that borrow KV have their own matrices in Google's files."""
    for name in ("attn_k", "attn_v", "attn_k_norm"):
        contents.tensors[f"blk.3.{name}.weight"] = contents.tensors[f"blk.0.{name}.weight"]
        contents.tensors[f"blk.4.{name}.weight"] = contents.tensors[f"blk.2.{name}.weight"]


def early_qwen3_next(contents):
    for name in [name for name in contents.tensors if "attn_qkv" in name]:
        whole = contents.tensors.pop(name)
        for part, rows in zip("abc", np.split(whole.data, [32, 64]), strict=True):
            contents.tensors[name.replace("attn_qkv", f"part_{part}")] = Stored(rows, whole.type)
    fuse("ssm_in", ("part_a", "part_b", "part_c", "attn_gate"), contents, turns=2)


def flatten_shared_gate(contents):
    """As llama-quantize leaves it."""
    for name in [name for name in contents.tensors if "ffn_gate_inp_shexp" in name]:
        contents.tensors[name] = contents.tensors[name].data[0]


def rename_architecture(new, contents):
    old = contents.metadata["general.architecture"]
    contents.metadata = {key.replace(old, new): one for key, one in contents.metadata.items()}
    contents.metadata["general.architecture"] = new


def ollamas_gpt_oss(contents):
    rename_architecture("gptoss", contents)
    contents.metadata["tokenizer.ggml.pre"] = "gpt-2"
    names = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "attn_sinks.weight": "attn_sinks"}
    rename(names, contents)


QKV = partial(fuse, "attn_qkv", ("attn_q", "attn_k", "attn_v"))
GATE_UP = partial(fuse, "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"))
BARE_DT = partial(rename, {"ssm_dt.bias": "ssm_dt"})
OLLAMA_HYBRID = {
    "attention.head_count_kv": [0, 0, 1],
    "attention.recurrent_layers": None,
    "norm_top_k_prob": True,
}
# A fixture, its other settings, and the edits.
FORMS = {
    "early Mixtral": ("mixtral-F16", {}, [unstack]),
    "fused": ("qwen3_moe-wide-Q4_K_M", {}, [GATE_UP]),
    "fused and paired": ("granitemoe-F16", {}, [QKV, GATE_UP]),
    "fused and gated": ("qwen3_5-F16", {"attention.recurrent_layers": None}, [QKV]),
    "merged K blocks": (
        "qwen3_5-wide-Q4_K_M",
        {},
        [partial(fuse, "attn_qkv_gate", ("attn_qkv", "attn_gate"))],
    ),
    "early Qwen3-Next": ("qwen3_next-F16", {}, [early_qwen3_next, flatten_shared_gate]),
    "Google's Gemma 4": ("gemma4-F16", {}, [add_unused_keys]),
    "Google's Gemma 4, fused": ("gemma4-F16", {}, [add_unused_keys, QKV]),
    "Ollama's gpt-oss": (
        "gpt_oss-F16",
        dict.fromkeys(("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length")),
        [ollamas_gpt_oss, QKV, partial(GATE_UP, turns=64)],
    ),
    "Ollama's Gemma 3": (
        "gemma3-F16",
        {"rope.freq_base": None, "rope.global.freq_base": 5e4, "final_logit_softcapping": 30.0}
        | {"rope.freq_base_swa": None, "rope.local.freq_base": 1e3, "mm.tokens_per_image": 256},
        [add_towers],
    ),
    "Ollama's Gemma 4": (
        "gemma4-moe-F16",
        {"audio.block_count": 1},
        [add_towers, partial(rename, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})],
    ),
    "Ollama's Qwen3.5": (
        "qwen3_5_moe-F16",
        OLLAMA_HYBRID
        | {"feed_forward_length": 0, "ssm.v_head_reordered": True, "rope.mrope_interleaved": True}
        | {"rope.dimension_sections": [3, 3, 2], "mrope_sections": [3, 3, 2], "image_token_id": 9},
        [BARE_DT, add_towers],
    ),
    "Ollama's Qwen3-Next": ("qwen3_next-F16", OLLAMA_HYBRID, [BARE_DT]),
    "Ollama's Qwen3-Next, converted": ("qwen3_next-F16", {}, [partial(rename_architecture, "qwen35moe")]),
    "Ollama's Qwen3-MoE, converted": ("qwen3_moe-F16", {"expert_feed_forward_length": None}, []),
    "Qwen3-Coder": ("qwen3_moe-F16", {"expert_shared_feed_forward_length": 0}, []),
    "Ollama's LFM2": (
        "lfm2-F16",
        {"feed_forward_length": 130},
        [partial(rename, {"token_embd_norm": "output_norm"})],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_another_form_is_the_same_model(path, caplog, form):
    name, settings, edits = FORMS[form]
    contents = read(name, settings)
    for edit in edits:
        edit(contents)
    ours, usual = GgufSource(contents.write(path)), GgufSource(CASES[name].path)
    assert ours.config.values == usual.config.values
    assert set(ours.tensors) == set(usual.tensors)
    for tensor in usual.tensors:
        assert ours.tensors[tensor].shape == usual.tensors[tensor].shape
        assert torch.equal(ours.tensors[tensor].read(), usual.tensors[tensor].read()), tensor
    text = "DON'T splitThis 12345"
    assert ours.tokenizer().encode(text) == usual.tokenizer().encode(text)
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_each_expert_is_read_from_its_place_in_the_file():
    tensors = GgufSource(CASES["gemma4-moe-F16"].path).tensors
    assert all(tensors[name].location for name in tensors if ".experts." in name)


def test_each_expert_has_its_own_scale(path):
    contents = read("qwen3_moe-F16")
    contents.tensors["blk.1.ffn_up_exps.scale"] = np.arange(8, dtype=np.float32)
    plain, scaled = (
        open_native_checkpoint(one).layer(1).feed_forward.linears
        for one in (CASES["qwen3_moe-F16"].path, contents.write(path))
    )
    for role, linear in plain.items():
        factor = int(role.partition(".")[2]) if role.startswith("expert_up") else 1
        assert torch.equal(scaled[role].weight.float(), linear.weight.float() * factor)


def test_value_heads_are_put_back_unless_blocks_span_them(path):
    """Heads of 64 are two blocks of Q8_0, and a quarter of one of Q4_K."""
    contents, name = read("qwen3_5-wide-Q4_K_M"), "model.layers.0.linear_attn.out_proj.weight"
    assert read_model(contents.write(path)).config["linear_value_heads_cycled"]
    contents.tensors["blk.0.ssm_out.weight"] = out = encode(
        contents.tensors["blk.0.ssm_out.weight"].decode(), "Q8_0"
    )
    source = GgufSource(contents.write(path))
    assert "linear_value_heads_cycled" not in source.config
    restored = Stored(source.tensors[name].read().numpy(), out.type).decode()
    assert np.array_equal(restored, out.decode().reshape(256, 4, 64)[:, [0, 2, 1, 3]].reshape(256, 256))


def test_ollamas_gemma_3_gets_the_settings_that_it_leaves_out(path):
    unsaid = ("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa", "rope.scaling.type")
    settings = dict.fromkeys((*unsaid, "rope.scaling.factor")) | {"context_length": 131072}
    config = read_model(read("gemma3-F16", settings).write(path)).config
    assert config["rms_norm_eps"] == 1e-6
    assert config["rope_parameters"] == {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }


@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2-F16", 46, 16), ("gemma2-F16", 42, 32)])
def test_the_largest_gemma_scales_its_scores_by_the_width(path, name, layers, scalar):
    contents = read(name, {"block_count": layers})
    first = {name: one for name, one in contents.tensors.items() if name.startswith("blk.0.")}
    for index in range(layers):
        contents.tensors |= {name.replace("0", str(index)): one for name, one in first.items()}
    assert read_model(contents.write(path)).config["query_pre_attn_scalar"] == scalar


REFUSED = [
    ("qwen3-F16", "expert_count", 4),
    ("mixtral-F16", "expert_used_count", 5),
    ("qwen3_moe-F16", "expert_feed_forward_length", [32, 64]),
    ("granite-F16", "rope.scaling.finetuned", False),
    ("granitemoe-F16", "expert_shared_feed_forward_length", 64),
    ("gpt_oss-F16", "rope.freq_base_swa", 100.0),
    ("lfm2-F16", "attention.sliding_window", 16),
    ("lfm2-F16", "attention.head_count_kv", [0, 2, 1, 0]),
    ("qwen3_5-F16", "nextn_predict_layers", 5),
    ("qwen3_5-F16", "attention.recurrent_layers", [True, False]),
    ("qwen3_5-F16", "ssm.time_step_rank", 3),
    ("qwen3_5_moe-F16", "norm_top_k_prob", False),
    ("gemma4-F16", "feed_forward_length", [64, 64, 64, 64, 128]),
    ("gemma4-F16", "attention.head_count_kv", [1, 2, 1, 1, 1]),
    ("gemma4-F16", "attention.sliding_window_pattern", [True, True, False, False, True]),
    ("gemma4-F16", "rope.dimension_count_swa", 16),
    ("gemma4-F16", "rope.scaling.factor", 8.0),
    ("phi3-F16", "rope.dimension_count", 31),
]


@pytest.mark.parametrize(("name", "key", "value"), REFUSED)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(path, name, key, value):
    assert re.search(rf"\.{key} is ", refusal(read(name, {key: value}).write(path)))
