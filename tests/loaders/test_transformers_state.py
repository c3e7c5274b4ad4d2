"""Architectures with no family whose caches or experts are unusual, against transformers on its own."""

import logging

import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.convert.writer import write_float
from halfbyte.modules.model.offload_sizes import footprint_of
from tests.loaders.test_transformers_path import TOKENS, quantize_with_twin, transformers_logits
from tests.scale.steps import lazy_model
from tests.tiny_models import build_model, edit_json, edit_tensors, load, logit_error, logits_of

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
DENSE = {**SIZES, "intermediate_size": 64, "max_position_embeddings": 128}
ROUTED = {
    "moe_intermediate_size": 64,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 24,
    "v_head_dim": 32,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
MODELS = {
    "deepseek_v3": {**DENSE, **ROUTED, **LATENT, "first_k_dense_replace": 1},
    "glm4_moe_lite": {**DENSE, **ROUTED, **LATENT},
    "granitemoehybrid": {
        **DENSE,
        **MAMBA,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
    },
    "nemotron_h": {
        **{key: value for key, value in DENSE.items() if key != "num_hidden_layers"},
        **ROUTED,
        "hybrid_override_pattern": "ME*-",
        "moe_shared_expert_intermediate_size": 64,
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
    "falcon_h1": {**DENSE, **MAMBA, "mamba_d_ssm": 128, "head_dim": 32},
    "bamba": {**DENSE, **MAMBA, "attn_layer_indices": [1]},
    "zamba2": {
        **DENSE,
        "layers_block_type": ["hybrid", "hybrid"],  # which share their attention's weights
        "mamba_d_state": 8,
        "chunk_size": 16,
    },
    "phimoe": {**DENSE, "num_local_experts": 4},  # its router is a linear that does more
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8},
    "qwen4_exp_text": {
        **DENSE,
        "head_dim": 32,
        "layer_types": ["linear_attention", "indexed_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "hc_count": 2,
        "hc_lowrank": 64,
        "ple_layer_ids": [1],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 16,
        "indexer_n_heads": 8,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
}

pytestmark = pytest.mark.slow


def build(folder, kind):
    build_model(folder, kind, **MODELS[kind])
    path, random = folder / "model.safetensors", torch.Generator().manual_seed(0)
    # A state that fades within a token or two would hide mistakes, and so would taps that start as zeros.
    tensors = load_file(path)
    changes = {name: torch.full_like(one, -3) for name, one in tensors.items() if name.endswith("A_log")}
    for name in (name for name in tensors if name.endswith("conv1d.weight")):
        changes[name] = torch.randn(tensors[name].shape, generator=random).half() / 2
    edit_tensors(path, changes)
    return folder


def usual_error(actual, expected):
    """Of all but a few rows, since a near tie can change a token's experts."""
    return ((actual - expected).abs().amax(1) / expected.abs().max()).quantile(0.8)


@pytest.mark.parametrize("kind", MODELS)
def test_chunks_of_several_sequences_resume_from_saved_states(tmp_path, kind):
    folder, other = build(tmp_path, kind), TOKENS[:32] + list(range(100, 110))
    first, second = transformers_logits(folder), transformers_logits(folder, other)
    runner = load(folder, context_size=128, threads=1).runner

    def error(expected, *spans):
        return logit_error(runner.forward(Batch.of(spans)), expected)

    runner.forward(Batch.of([Span(list(range(200, 328)), 0, [0, 1, 2, 3])]))  # leaves its keys and its state
    assert error(first[:35], Span(TOKENS[:35], 0, [2, 0], 35, saves={31: 1, 34: 0})) < 1e-4
    branch = Span(other[32:], 32, [2, 3], 2, slot=1, saves={9: 2})
    assert error(torch.cat([second[-2:], first[35:36]]), branch, Span(TOKENS[35:36], 35, [2, 0])) < 1e-4
    guessed = Span([*TOKENS[36:38], 9, 9], 36, [2, 0], 0, saves={1: 3, 3: 0})
    assert error(second[-2:], guessed, branch) < 1e-4  # the snapshot is still whole
    assert error(first[38:], Span(TOKENS[38:], 38, [2, 0], 12, slot=3)) < 1e-4


@pytest.mark.parametrize("kind", ["deepseek_v3", "granitemoehybrid", "nemotron_h", "qwen4_exp_text"])
def test_rounded_and_quantized_weights(tmp_path, caplog, kind):
    caplog.set_level(logging.INFO)
    expected = transformers_logits(build(tmp_path, kind))
    rounded, exact = load(tmp_path, "cpu", bits=8, threads=1), load(tmp_path, "cpu", threads=1)
    assert usual_error(logits_of(rounded, TOKENS), expected) < 4e-2
    assert rounded.info.weight_bytes < 0.6 * exact.info.weight_bytes
    planned = [footprint_of(lazy_model(tmp_path, bits=bits), CpuBackend(1)).total for bits in (0, 8)]
    saved = exact.info.weight_bytes - rounded.info.weight_bytes
    assert planned[0] - planned[1] == pytest.approx(saved, rel=0.15)
    assert "runs through transformers" in caplog.text
    assert ("--speculate and --draft-model have no effect" in caplog.text) == (kind != "deepseek_v3")
    expected = quantize_with_twin(tmp_path)
    assert usual_error(logits_of(load(tmp_path, threads=1), TOKENS), expected) < 2e-3


def test_the_cache_is_sized_without_the_weights(tmp_path):
    assert open_checkpoint(build(tmp_path / "a", "deepseek_v3")).spec.cache == CacheShape(2 * 2 * (64 + 8))
    state = 4 * (4 * 32 * 8 + (128 + 2 * 8) * 4)  # the heads' matrices, and four taps' inputs
    assert open_checkpoint(build(tmp_path / "b", "bamba")).spec.cache == CacheShape(256, state_bytes=state)


def test_a_layer_that_guesses_further_tokens_is_skipped(tmp_path):
    expected = transformers_logits(build(tmp_path, "glm4_moe_lite"))
    edit_tensors(tmp_path / "model.safetensors", {"model.layers.2.enorm.weight": torch.ones(64)})
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert logit_error(logits_of(load(tmp_path, threads=1), TOKENS), expected) < 1e-4
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(LoadError, match="has no place"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["granitemoehybrid", "nemotron_h"])
def test_a_converted_copy_keeps_the_names_that_transformers_reads(tmp_path, kind):
    expected = transformers_logits(build(tmp_path / "source", kind))
    (tmp_path / "float").mkdir()
    write_float(open_checkpoint(tmp_path / "source"), tmp_path / "float", "fp32")
    assert logit_error(transformers_logits(tmp_path / "float"), expected) < 1e-5


def test_a_bias_that_is_tied_to_the_heads_is_found(tmp_path):
    build_model(tmp_path, "roberta", **DENSE, is_decoder=True, pad_token_id=0)
    assert logit_error(logits_of(load(tmp_path, threads=1), TOKENS), transformers_logits(tmp_path)) < 1e-4


def test_a_model_with_state_outside_the_cache_is_refused(tmp_path):
    build_model(tmp_path, "rwkv", hidden_size=32, num_hidden_layers=2)
    with pytest.raises(LoadError, match="does not run through transformers"):
        load(tmp_path)
