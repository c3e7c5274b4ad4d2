"""--kv-bits, from the command line to a runner's limits and its memory."""

import json
import logging
from dataclasses import replace

import pytest

from halfbyte.kernels.host import GIB
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.random_weights import shape_spec
from halfbyte.modules.cli.main import main
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.cache.state import StateCache
from halfbyte.modules.model import context
from halfbyte.modules.model.cache_size import page_bytes, snapshot_bytes
from halfbyte.modules.model.context import Memory, choose_kv_bits, explain_cut, fit_context, plan_capacity
from halfbyte.modules.model.load import load_shape
from halfbyte.modules.model.memory import Capacity, least_limits
from tests.scale.steps import TOKENS, plan_of
from tests.tiny_models import build_model, load, logit_error, logits_of


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("models") / "llama")


def test_a_model_loads_with_8_bits_says_so_and_predicts_nearly_the_same(llama, caplog):
    caplog.set_level(logging.INFO, "halfbyte")
    wide = load(llama)
    assert "KV cache" not in caplog.text
    narrow = load(llama, kv_bits=8)
    assert "in an 8-bit KV cache" in caplog.text
    assert 1e-4 < logit_error(logits_of(narrow, TOKENS), logits_of(wide, TOKENS)) < 0.03


def test_a_shape_takes_the_bits_too(tmp_path):
    plan = plan_of(tmp_path, kv_bits=8)
    assert load_shape(plan, "opt-tiny", ReferenceBackend(), act_order=False, sequences=1).limits.kv_bits == 8


def test_the_same_memory_holds_nearly_twice_the_context(monkeypatch):
    monkeypatch.setattr(context, "_can_map", lambda size: True)
    spec = replace(shape_spec("llama-7b"), max_position_embeddings=131072)

    def fitted(kv_bits):
        capacity = plan_capacity(spec, None, None, None, 16, kv_bits)
        limits = fit_context(spec, capacity, CPU_STEPS, [Memory(spec.cache, 18 * GIB, device="cpu")])
        return limits, explain_cut(spec, capacity, limits)

    (narrow, narrow_note), (wide, wide_note) = fitted(8), fitted(16)
    assert (narrow.max_positions, wide.max_positions) == (62 * 1024, 31 * 1024)
    assert narrow.memories[0].page_bytes == 32 * 32 * 32 * (2 * 128 + 4)  # which the headroom goes by
    assert "would take 64.00 GiB" in wide_note and "With --kv-bits 8 it would take 32.50" in wide_note
    assert "would take 32.50 GiB" in narrow_note and "--kv-bits" not in narrow_note


def test_windows_and_their_snapshots_are_counted_in_8_bits():
    cache, token_bytes = shape_spec("gemma3-4b").cache, 4 * (2 * 256 + 4)
    limits = least_limits(cache, Capacity(8192, None, 1, kv_bits=8), CPU_STEPS)
    assert page_bytes(cache, limits) == 32 * 5 * token_bytes
    assert snapshot_bytes(cache, limits) == 1024 * 29 * token_bytes
    assert StateCache(cache, limits, PagePool(1, 1), True).window_pages.item_bytes == 32 * 29 * token_bytes


def test_inspect_counts_the_cache_in_the_bits_that_are_asked_for(llama, capsys):
    assert main(["inspect", str(llama), "--json", "--kv-bits", "8"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["kv_cache_bytes"] == found["context_size"] * 2 * 2 * (2 * 32 + 4)


@pytest.mark.slow
def test_a_model_that_runs_through_transformers_keeps_16_bits_and_says_so(tmp_path, caplog):
    from tests.loaders.test_transformers_path import build

    assert load(build(tmp_path / "tiny", "glm"), kv_bits=8).runner.limits.kv_bits == 16
    assert "--kv-bits 8 has no effect: tiny runs through transformers" in caplog.text


def test_an_embedder_keeps_16_bits_and_says_so(caplog):
    assert choose_kv_bits("tiny", shape_spec("opt-tiny"), 8, "embed") == 16
    assert "--kv-bits 8 has no effect: tiny is a model to embed with" in caplog.text
