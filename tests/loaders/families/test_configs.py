"""What configs turn into, and which of them are refused or left to transformers."""

import json
import math
import shutil

import pytest

from halfbyte.kernels.ops import Attention, Convolve, DeltaRule
from halfbyte.kernels.reference.recurrent import state_shape
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.checkpoints.selection import open_checkpoint, open_native_checkpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.model.graph import DecoderGraph
from tests.loaders.families.models import TOKENS, transformers_logits
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_json, edit_tensors, load, logit_error, logits_of

FOLDER = shared_path("families")


def spec_of(case, **changes):
    values = json.loads((FOLDER / case / "config.json").read_text())
    values.get("text_config", values).update(changes)
    return describe_model(Config("config.json", values), case).spec


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "gemma4-moe", "gpt_oss", "lfm2", "qwen3_5"])
def test_the_cache_is_what_the_ops_keep(case):
    checkpoint, kept = open_native_checkpoint(FOLDER / case), CacheShape()
    for op in DecoderGraph(checkpoint.spec).ops(checkpoint):
        if isinstance(op, Attention) and not op.borrows:
            size = 2 * 2 * op.kv_heads * op.head_dim
            kept += CacheShape(window_bytes=size, window=op.window) if op.window else CacheShape(size)
        elif isinstance(op, Convolve | DeltaRule):
            kept += CacheShape(state_bytes=4 * math.prod(state_shape(op)))
    assert checkpoint.spec.cache == kept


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
    assert spec.cache == CacheShape(5 * 4096, 29 * 4096, 1024)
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
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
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
    ("case", "name"),
    [
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_scales"),
        ("gemma4-moe", "model.layers.0.layer_scalar"),
        ("qwen3_next", "model.layers.1.linear_attn.A_log"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, case, name):
    folder = shutil.copytree(FOLDER / case, tmp_path / case, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    edit_tensors(folder / "model.safetensors", {name: None})
    with pytest.raises(LoadError, match=f"has no tensor {name}"):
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
