"""Architectures with no family, against transformers running on its own."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from halfbyte.kernels.batch import Batch, Span
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.convert.inspection import inspect_model
from halfbyte.modules.convert.writer import write_float, write_quantized
from tests.loaders.gptq_files import random_layer
from tests.tiny_models import (
    VOCAB_SIZE,
    build_model,
    edit_json,
    edit_tensors,
    load,
    logit_error,
    logits_of,
    write_tokenizer,
)

TOKENS = list(range(5, 55))
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_LIKE = {**SIZES, "intermediate_size": 256, "num_key_value_heads": 2, "max_position_embeddings": 128}
MODELS = {
    "gemma": ("gemma", {**LLAMA_LIKE, "head_dim": 64}),
    "vaultgemma": (
        "vaultgemma",
        {**LLAMA_LIKE, "head_dim": 32, "sliding_window": 16, "attn_logit_softcapping": 1.0},
    ),
    "glm": ("glm", {**LLAMA_LIKE, "head_dim": 32}),
    "falcon": ("falcon", SIZES),
    "falcon-alibi": (
        "falcon",
        {**SIZES, "alibi": True, "multi_query": False, "bias": True, "parallel_attn": False},
    ),
    "bloom": ("bloom", SIZES),
    "minimax_m2": (
        "minimax_m2",
        {**LLAMA_LIKE, "head_dim": 32, "num_local_experts": 3, "num_experts_per_tok": 2},
    ),
}

# For each token, a key and a value in 16 bits in two layers, where that is not 1024.
KV_BYTES = {"vaultgemma": 512, "glm": 512, "falcon": 256, "minimax_m2": 512}


def build(folder, case, **changes):
    model_type, sizes = MODELS[case]
    return build_model(folder, model_type, **sizes | changes)


def transformers_logits(folder, tokens=TOKENS):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def quantize_with_twin(folder):
    """Makes the blocks' linears random GPTQ, and gives transformers' logits for the same weights."""
    path = folder / "model.safetensors"
    original, packed, floats = {name: tensor.clone() for name, tensor in load_file(path).items()}, {}, {}
    for seed, (name, tensor) in enumerate(original.items()):
        if tensor.ndim == 2 and len(tensor) >= 32 and any(part.isdigit() for part in name.split(".")):
            layer = name.removesuffix(".weight")
            tensors, _, floats[name] = random_layer(layer, *tensor.shape, 4, 64, act_order=True, seed=seed)
            packed |= tensors
    edit_tensors(path, floats)
    expected = transformers_logits(folder)
    save_file({name: tensor for name, tensor in original.items() if name not in floats} | packed, path)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("case", MODELS)
def test_gptq_matches_transformers_and_the_log_says_how_it_runs(tmp_path, caplog, case):
    caplog.set_level(logging.INFO)
    expected = quantize_with_twin(build(tmp_path, case))
    assert logit_error(logits_of(load(tmp_path), TOKENS), expected) < 2e-3
    model = load(tmp_path, "cpu")
    errors = (logits_of(model, TOKENS) - expected).abs().amax(1) / expected.abs().max()
    assert errors.quantile(0.9 if case == "minimax_m2" else 1) < 4e-2  # a near tie can change the experts
    assert (model.info.family, model.info.format, model.info.bits) == (MODELS[case][0], "gptq", 4)
    assert "runs through transformers" in caplog.text
    found = inspect_model(tmp_path)
    assert not found.native and found.act_order
    assert found.kv_cache_bytes == found.context_size * KV_BYTES.get(case, 1024)


@pytest.mark.parametrize("case", ["vaultgemma", "falcon", "bloom"])
def test_ragged_chunks_on_shared_and_recycled_pages(tmp_path, case):
    folder, other = build(tmp_path, case), TOKENS[:32] + list(range(100, 110))
    first, second = transformers_logits(folder), transformers_logits(folder, other)
    forward = load(folder).runner.forward
    forward(Batch.of([Span(list(range(200, 328)), 0, [0, 1, 2, 3])]))  # leaves its keys in every page
    assert forward(Batch.of([Span(TOKENS[:35], 0, [2, 0], outputs=0)])).shape == (0, first.shape[1])
    logits = forward(Batch.of([Span(other[32:], 32, [2, 3], outputs=2), Span(TOKENS[35:49], 35, [2, 0])]))
    assert logit_error(logits, torch.cat([second[-2:], first[48:49]])) < 1e-4
    assert logit_error(forward(Batch.of([Span(TOKENS[49:], 49, [2, 0])])), first[49:]) < 1e-4


def test_a_float_model_saved_from_the_bare_decoder_is_rounded_while_loading(tmp_path):
    expected, path = transformers_logits(build(tmp_path, "bloom")), tmp_path / "model.safetensors"
    save_file({name.removeprefix("transformer."): one.clone() for name, one in load_file(path).items()}, path)
    rounded, exact = load(tmp_path, "cpu", bits=8), load(tmp_path, "cpu")
    assert logit_error(logits_of(rounded, TOKENS), expected) < 4e-2
    assert rounded.info.weight_bytes < 0.6 * exact.info.weight_bytes


def test_longrope_uses_one_set_of_frequencies_for_the_whole_context(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    rope["original_max_position_embeddings"] = 32
    build(tmp_path, "glm", rope_parameters=rope, partial_rotary_factor=1.0)
    short, long = load(tmp_path), load(tmp_path, context_size=128)
    assert short.info.context_size == 32
    assert logit_error(logits_of(short, TOKENS[:20]), transformers_logits(tmp_path, TOKENS[:20])) < 1e-4
    assert logit_error(logits_of(long, TOKENS[:20]), transformers_logits(tmp_path)[:20]) < 1e-4


VISION = {**SIZES, "intermediate_size": 32, "image_size": 32, "patch_size": 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("llava", {"model_type": "gemma", "head_dim": 32}, VISION),
        ("idefics3", {"model_type": "llama", "is_decoder": False}, VISION),
        (
            "qwen2_vl",
            {"rope_parameters": MROPE},
            {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 128},
        ),
    ],
)
def test_a_model_that_sees_pictures_runs_its_text_decoder(tmp_path, wrapper, text, vision):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = {**LLAMA_LIKE, "vocab_size": VOCAB_SIZE, "pad_token_id": 0, **text}
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.half().save_pretrained(write_tokenizer(tmp_path))
    with torch.no_grad():
        expected = whole.float()(input_ids=torch.tensor([TOKENS])).logits[0]
    forward = load(tmp_path).runner.forward
    steps = Span(TOKENS[:30], 0, [1, 0], 30), Span(TOKENS[30:], 30, [1, 0], 20)
    assert logit_error(torch.cat([forward(Batch.of([span])).clone() for span in steps]), expected) < 1e-3


def test_it_converts_like_any_other(tmp_path):
    expected = quantize_with_twin(build(tmp_path / "source", "falcon-alibi"))
    for name in ("gptq", "float"):
        (tmp_path / name).mkdir()
    write_quantized(open_checkpoint(tmp_path / "source"), tmp_path / "gptq", "gptq")
    write_float(open_checkpoint(tmp_path / "gptq"), tmp_path / "float", "fp32")
    assert logit_error(transformers_logits(tmp_path / "float"), expected) < 1e-5


def test_a_config_cannot_choose_code_to_run(tmp_path):
    expected = transformers_logits(build(tmp_path, "falcon"))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(tmp_path / "config.json", auto_map=classes, _attn_implementation="no_such_attention")
    assert logit_error(logits_of(load(tmp_path), TOKENS), expected) < 1e-4
    edit_json(tmp_path / "config.json", model_type="custom")
    with pytest.raises(LoadError, match="own code is never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"model_type": "bert"}, "is an embedding model"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"intermediate_size": 512}, "has shape"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, changes, message):
    edit_json(build(tmp_path, "glm") / "config.json", **changes)
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("value", [None, torch.full((128,), torch.nan)])
def test_a_missing_or_damaged_norm_is_named(tmp_path, value):
    edit_tensors(build(tmp_path, "gemma") / "model.safetensors", {"model.norm.weight": value})
    with pytest.raises(LoadError, match=r"model\.norm\.weight"):
        load(tmp_path)
