"""A GGUF as a source, against the folder that it was made from."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.gguf.model import read_model
from tests.gguf_writer import Contents, Stored, from_folder, tiny_llama
from tests.tiny_models import build_model, load, logit_error, logits_of, write_tokenizer

TOKENS = list(range(5, 45))
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox-sequential": ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0}),
    "gpt2": ("gpt2", {}),
}


def logits(path, **options):
    return logits_of(load(path, **options), TOKENS)


def transformers_logits(config, tensors):
    """What transformers makes of a source's config and tensors, all of which it must have a place for."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config.values))))
    head = next(name for name, module in model.named_children() if module is model.get_output_embeddings())
    state = {name.replace("embed_out", head): tensors[name].read() for name in tensors}
    result = model.load_state_dict(state, strict=False)
    assert not result.unexpected_keys
    assert result.missing_keys == [f"{head}.weight"] * config.values["tie_word_embeddings"]
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0]


def assert_transformers_agrees(path):
    source = open_native_checkpoint(path).source
    assert logit_error(logits(path), transformers_logits(source.config, source.tensors)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_the_same_as_its_folder(tmp_path, path, name):
    model_type, config = MODELS[name]
    folder = build_model(tmp_path / "folder", model_type, **config)
    original = open_native_checkpoint(folder)
    ours = open_native_checkpoint(from_folder(folder).write(path))
    assert set(ours.store) == set(original.store)
    assert all(
        torch.equal(ours.store[name].read().half(), original.store[name].read()) for name in ours.store
    )
    assert replace(ours.spec, norm_eps=0) == replace(original.spec, norm_eps=0)
    assert ours.spec.norm_eps == pytest.approx(original.spec.norm_eps)
    assert_transformers_agrees(path)

    # Quantized rows are moved as bytes, and GPT-2's stay as the file has them.
    assert logit_error(logits(from_folder(folder, "Q8_0").write(path)), logits(folder)) < 0.05


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 32}
ROPES = {
    "linear": ({"scaling.type": "linear", "scaling.factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
    "untyped": ({"scaling.factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
    "early": ({"scale_linear": 2.0}, {"rope_type": "linear", "factor": 2.0}),
    "none": ({"scaling.type": "none", "scaling.factor": 2.0}, None),
    "zero": ({"scaling.factor": 0.0}, None),
    "yarn": (YARN_KEYS, YARN),
    "yarn-tuned": (
        YARN_KEYS
        | {"scaling.attn_factor": 1.5, "scaling.yarn_beta_fast": 4.0, "scaling.yarn_truncate": False},
        YARN | {"attention_factor": 1.5 * (1 + 0.1 * np.log(4)), "beta_fast": 4.0, "truncate": False},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROPES)
def test_rotary_scaling_matches_transformers(contents, path, name):
    keys, scaling = ROPES[name]
    plain = open_native_checkpoint(contents.write(path.with_name("plain.gguf"))).source
    config = replace(plain.config, values={**plain.config.values, "rope_scaling": scaling})
    contents.metadata |= {f"llama.rope.{key}": value for key, value in keys.items()}
    assert logit_error(logits(contents.write(path)), transformers_logits(config, plain.tensors)) < 1e-4


def test_rope_freqs_divide_the_frequencies_in_words_that_transformers_reads(contents, path):
    contents.tensors["rope_freqs.weight"] = np.array([1, 3, 8, 1e30], np.float32)
    contents.metadata["llama.rope.scaling.factor"] = 2.0
    rotary = open_native_checkpoint(contents.write(path)).spec.layers[0].mixer.rotary
    assert (*rotary.frequencies, rotary.magnitude) == pytest.approx([1 / 2, 0.1 / 6, 0.01 / 16, 0, 1])
    assert_transformers_agrees(path)


@pytest.mark.parametrize(
    ("window", "pattern", "expected"),
    [(8, None, [8, 8]), (8, 2, [8, None]), (8, [False, True], [None, 8]), (0, None, [None, None])],
)
def test_sliding_windows(contents, path, window, pattern, expected):
    contents.metadata["llama.attention.sliding_window"] = window
    contents.metadata |= {"llama.attention.sliding_window_pattern": pattern} if pattern else {}
    layers = open_native_checkpoint(contents.write(path)).spec.layers
    assert [layer.mixer.sliding_window for layer in layers] == expected


def test_a_fused_qkv_is_the_same_as_its_parts(path):
    contents = tiny_llama("Q8_0", width=32)
    for part, rows in zip("qkv", (32, 16, 16), strict=True):
        contents.tensors[f"blk.0.attn_{part}.bias"] = np.linspace(-1, 1, rows, dtype=np.float32)
        contents.tensors[f"blk.0.attn_{part}.scale"] = np.array([2], np.float32)
    expected = logits(contents.write(path))
    weights, biases, scales = (
        [contents.tensors.pop(f"blk.0.attn_{part}.{suffix}") for part in "qkv"]
        for suffix in ("weight", "bias", "scale")
    )
    contents.tensors["blk.0.attn_qkv.weight"] = Stored(np.vstack([w.data for w in weights]), weights[0].type)
    contents.tensors |= {"blk.0.attn_qkv.bias": np.hstack(biases), "blk.0.attn_qkv.scale": scales[0]}
    assert torch.equal(logits(contents.write(path)), expected)


@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
def test_a_scale_multiplies_its_linear(path, type_name):
    contents = tiny_llama(type_name, width=32)
    expected = 0.5 * logits(contents.write(path))
    contents.tensors |= {f"output.{name}": np.array([0.5], np.float32) for name in ("scale", "input_scale")}
    assert logit_error(logits(contents.write(path)), expected) < 1e-4


def test_ollamas_dialect_in_a_blob(contents, tmp_path):
    expected = logits(contents.write(tmp_path / "plain.gguf"))
    contents.tensors |= {
        f"{tower}.blk.0.weight": np.ones((2, 2, 2), np.float16) for tower in ["v", "a", "mm", "mtp"]
    }
    contents.metadata |= {
        "llama.vision.block_count": 1,
        "llama.attention.head_count_kv": [2, 2],
        "llama.attention.head_dim": 8,
        "llama.attention.layer_norm_epsilon": 1e-5,
        "llama.expert_count": 0,
        "llama.pooling_type": 0,
        "llama.vocab_size": 99,
    }
    assert torch.equal(logits(contents.write(tmp_path / "sha256-00ff")), expected)


@pytest.mark.parametrize(
    ("key", "value", "is_named"),
    [
        ("rope.scaling.yarn_attn_factor", 1.0, True),
        ("rope.scaling.yarn_attn_factor", 0.8782488, True),
        ("rope.scaling.yarn_log_multiplier", 0.1, True),
        ("rope.freq_base_swa", 1e4, True),
        ("rope.scale_linear", 2.0, True),
        ("attention.scale", 0.5, True),
        ("expert_gating_func", 1, True),
        ("not_invented_yet", ["x"] * 5000, True),
        ("rope.scaling.finetuned", True, False),
        ("tensor_data_layout", "Meta AI original pth", False),
        ("expert_used_count", 0, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_setting_that_llama_cpp_ignores_changes_nothing(contents, path, caplog, key, value, is_named):
    contents.metadata |= {f"llama.rope.{name}": one for name, one in YARN_KEYS.items()}
    expected = read_model(contents.write(path)).config
    contents.metadata[f"llama.{key}"] = value
    assert read_model(contents.write(path)).config == expected
    open_native_checkpoint(path)
    assert (f"llama.{key}" in caplog.text) == is_named


def test_ollamas_rotary_size_for_heads_of_their_own_size(tmp_path, path):
    folder = build_model(tmp_path / "folder", head_dim=16)
    contents = from_folder(folder)
    contents.metadata |= {"llama.attention.head_dim": 16, "llama.rope.dimension_count": 128 // 4}
    assert logit_error(logits(contents.write(path)), logits(folder)) < 1e-4


@pytest.mark.parametrize("spare_rows", [-3, 3])
def test_the_rows_and_the_tokens_may_differ(contents, path, spare_rows):
    tokens = len(contents.metadata["tokenizer.ggml.tokens"])
    for name in ("token_embd.weight", "output.weight"):
        contents.tensors[name] = np.resize(contents.tensors[name].data, (tokens + spare_rows, 32))
    model = load(contents.write(path))
    assert logits_of(model, TOKENS).shape[1] == tokens + spare_rows
    assert model.tokenizer.vocab_size == min(tokens, tokens + spare_rows)


def test_a_split_has_its_stem_for_a_name_and_heeds_nothing_else_in_its_folder(contents, path):
    contents.write(path, shards=2)
    shards = sorted(path.parent.iterdir())
    for name in ("config.json", "quantize_config.json", "generation_config.json", "tokenizer.json"):
        path.with_name(name).write_text("another model's")
    checkpoint = open_native_checkpoint(shards[1])
    assert (checkpoint.name, checkpoint.format, checkpoint.source.paths) == ("model", "gguf", shards)
    assert checkpoint.store.file_bytes == sum(shard.stat().st_size for shard in shards)
    assert checkpoint.source.tokenizer().eos_ids >= {2}


def test_flags_that_agree_with_the_file_are_taken(path):
    tiny_llama("Q4_0", width=64).write(path)
    found = open_native_checkpoint(path, WeightChoice(4, 32, "LLaMA")).quantization
    assert (found.bits, found.group_size) == (4, 32)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (WeightChoice(bits=8), "--gptq-bits 8 does not match model "),
        (WeightChoice(bits=0), "--gptq-bits 0 does not match model "),
        (WeightChoice(group_size=128), "--groupsize 128 does not match model "),
        (WeightChoice(family="opt"), "model holds a llama model, not opt; drop --gptq-model-type"),
    ],
)
def test_flags_that_disagree_are_refused_by_name(path, choice, message):
    with pytest.raises(LoadError, match=message):
        open_native_checkpoint(tiny_llama("Q4_0", width=64).write(path), choice)


def test_a_float_file_is_rounded_when_bits_are_asked_for(path):
    info = load(tiny_llama(width=64).write(path), bits=4, group_size=32).info
    assert (info.bits, info.group_size) == (4, 32)


def test_another_tokenizer_stands_in_for_one_that_the_file_lacks(contents, path, tmp_path):
    contents.metadata = {key: value for key, value in contents.metadata.items() if "tokenizer" not in key}
    with pytest.raises(LoadError, match="--tokenizer"):
        load(contents.write(path))
    other = write_tokenizer(tmp_path / "other", chat_template="other")
    assert load(path, tokenizer=str(other)).tokenizer.chat_template == "other"


@pytest.mark.parametrize("is_gguf", [True, False])
def test_a_gguf_can_lend_its_tokenizer(contents, path, tmp_path, is_gguf):
    model = contents.write(path) if is_gguf else build_model(tmp_path / "folder", num_hidden_layers=1)
    lender = Contents(contents.metadata | {"tokenizer.chat_template": "{{}}"}, {}).write(tmp_path / "v.gguf")
    assert load(model, tokenizer=str(lender)).tokenizer.chat_template.endswith("{{}}")
