"""What configs turn into, and which of them are refused or left to transformers."""

import json
import math
import shutil

import pytest
import torch

from halfbyte.kernels.ops import Attention, Convolve, DeltaRule
from halfbyte.kernels.reference.recurrent import state_shape
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.checkpoints.selection import open_checkpoint, open_native_checkpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError, UnsupportedError
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.model.graph import DecoderGraph
from tests.loaders.families.models import TOKENS, tensors_of, transformers_logits
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_json, edit_tensors, load, logit_error, logits_of

FOLDER = shared_path("families")


def spec_of(case, **changes):
    values = json.loads((FOLDER / case / "config.json").read_text())
    values.get("text_config", values).update(changes)
    return describe_model(Config("config.json", values), case).spec


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "gemma4-moe", "gpt_oss", "lfm2", "qwen3_5"])
def test_the_cache_is_what_the_ops_keep_in_8_bits(case):
    checkpoint, kept = open_native_checkpoint(FOLDER / case), CacheShape()
    for op in DecoderGraph(checkpoint.spec).ops(checkpoint):
        if isinstance(op, Attention) and not op.borrows:
            size = op.kv_heads * (2 * op.head_dim + 4)
            kept += CacheShape(window_bytes=size, window=op.window) if op.window else CacheShape(size)
        elif isinstance(op, Convolve | DeltaRule):
            kept += CacheShape(state_bytes=4 * math.prod(state_shape(op)))
    assert checkpoint.spec.cache.in_bits(8) == kept


def test_layers_that_borrow_are_grouped_with_their_lenders_and_carry_their_inputs():
    sharing, plain = spec_of("gemma4"), spec_of("gemma4-moe")
    assert sharing.layer_groups == [range(1), range(1, 5)]
    assert plain.layer_groups == [range(1), range(1, 2)]
    assert [buffer.width for buffer in DecoderGraph(sharing).carried] == [64, 5 * 32]
    assert [buffer.width for buffer in DecoderGraph(plain).carried] == [64]


def test_gemma_3_4b_is_described_by_its_released_config_which_leaves_out_every_default():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    spec, layout, _ = describe_model(Config("config.json", {"model_type": "gemma3", "text_config": text}), "")
    assert spec.cache == CacheShape(5 * 4096, 29 * 4096, 1024, 0, 5 * 2032, 29 * 2032)
    assert (spec.vocab_size, layout.tied) == (262208, True)
    assert [layer.mixer.rotary.frequencies[0] for layer in spec.layers[4:6]] == [1, 1 / 8]


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("mixtral", {"num_experts_per_tok": 5}),
        ("mixtral", {"num_local_experts": 10**9}),
        ("mixtral", {"hidden_act": "relu2"}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"layer_types": ["sliding_attention"]}),
        ("gemma2", {"layer_types": ["chunked_attention"] * 3}),
        ("gemma2", {"attn_logit_softcapping": -1}),
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 2}}),
        ("gemma4", {"rope_parameters": {"rope_type": "linear", "factor": 2}}),
        ("gemma4", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("gemma4", {"num_kv_shared_layers": 3}),
        ("gemma4", {"num_kv_shared_layers": 9}),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}),
        ("gemma4", {"vocab_size_per_layer_input": 100}),
        ("qwen3_5", {"linear_num_key_heads": 3}),
        ("qwen3_5", {"output_gate_type": "sigmoid"}),
        ("granite", {"residual_multiplier": 0}),
    ],
)
def test_a_setting_that_cannot_be_run_is_refused_by_name(case, change):
    with pytest.raises(LoadError, match=f"{next(iter(change))} is "):
        spec_of(case, **change)


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("qwen3", {"is_causal": False}),
    ],
)
def test_a_model_that_looks_both_ways_is_not_left_to_transformers(case, change):
    with pytest.raises(LoadError, match=f"{next(iter(change))} is .*does not write text") as refusal:
        spec_of(case, **change)
    assert not isinstance(refusal.value, UnsupportedError)


@pytest.mark.parametrize("case", ["gemma3", "gemma4"])
def test_rotary_settings_that_say_nothing_may_stand_beside_those_of_each_kind_of_layer(case):
    values = json.loads((FOLDER / case / "config.json").read_text())
    rope = values.get("text_config", values)["rope_parameters"] | {"rope_theta": None, "rope_type": "default"}
    assert spec_of(case, rope_parameters=rope) == spec_of(case)


def copy_of(case, tmp_path):
    folder = shutil.copytree(FOLDER / case, tmp_path / case, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    return folder


@pytest.mark.parametrize(
    ("method", "dtype"),
    [("fp8", torch.float8_e4m3fn), ("modelopt", torch.uint8), ("bitsandbytes", torch.uint8)],
)
def test_a_format_that_keeps_the_name_of_floats_is_refused_by_its_own(tmp_path, method, dtype):
    folder, name = copy_of("mixtral", tmp_path), "model.layers.0.self_attn.q_proj.weight"
    edit_tensors(folder / "model.safetensors", {name: tensors_of(folder)[name].to(dtype)})
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(LoadError, match=f"names the format {method}, .*choose a GPTQ"):
        open_checkpoint(folder)


def test_a_quantized_table_is_not_called_missing(tmp_path):
    folder = copy_of("gemma4", tmp_path)
    name = next(name for name in tensors_of(folder) if "embed_tokens_per_layer" in name)
    edit_tensors(folder / "model.safetensors", {name: None, f"{name}_packed": torch.zeros(512, 20).int()})
    with pytest.raises(LoadError, match="embed_tokens_per_layer are quantized"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_scales"),
        ("gpt_oss", "model.layers.1.self_attn.q_proj.weight"),
        ("gemma4-moe", "model.layers.0.layer_scalar"),
        ("qwen3_next", "model.layers.1.linear_attn.A_log"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, case, name):
    folder = copy_of(case, tmp_path)
    edit_tensors(folder / "model.safetensors", {name: None})
    with pytest.raises(LoadError, match=f"has no (tensor {name}|weights for {name.removesuffix('.weight')})"):
        open_checkpoint(folder)


@pytest.mark.slow
def test_a_setting_that_no_block_has_runs_through_transformers_and_the_log_says_why(tmp_path, caplog):
    folder = build_model(tmp_path, "granite", hidden_act="relu2")
    model = load(folder, family="Granite")
    assert not isinstance(model.runner.spec, DecoderSpec)
    assert logit_error(logits_of(model, TOKENS), transformers_logits(folder)) < 1e-4
    assert 'hidden_act is "relu2"' in caplog.text
    with pytest.raises(LoadError, match='hidden_act is "relu2"'):
        open_native_checkpoint(folder)
    edit_json(folder / "config.json", hidden_act="nothing")
    with pytest.raises(LoadError, match=r'hidden_act is "nothing".*through transformers'):
        load(folder)


@pytest.mark.parametrize(("case", "flag"), [("gemma3", "Gemma3"), ("lfm2", "lfm2"), ("phi3", "Phi-3")])
def test_the_model_type_flag_must_name_the_same_family(case, flag):
    assert open_checkpoint(FOLDER / case, WeightChoice(family=flag)).spec.family == case
    with pytest.raises(LoadError, match="not llama; drop --gptq-model-type"):
        open_checkpoint(FOLDER / case, WeightChoice(family="llama"))
