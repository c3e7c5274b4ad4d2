"""The default context: the model's own as far as memory allows, at no cost until it is used."""

import logging
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels import rotary_tables
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, Span
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.host import GIB
from halfbyte.kernels.ops import Rotary
from halfbyte.kernels.rotary import rotary_table
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import PromptTooLong
from halfbyte.modules.engine.request import Request
from halfbyte.modules.model import context
from halfbyte.modules.model.cache_size import cache_bytes
from halfbyte.modules.model.context import Memory, explain_cut, fit_context, plan_capacity
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.memory import fit_limits, least_limits
from tests.engine.fakes import PagedRunner
from tests.scale.steps import plan_of
from tests.tiny_models import build_model, load, logit_error, logits_of

KIB = 1024
LLAMA_8B = CacheShape(128 * KIB)
GEMMA_4B = CacheShape(20 * KIB, 116 * KIB, 1024)
QWEN_4B = CacheShape(32 * KIB, state_bytes=50 * KIB * KIB)
SHAPES = [LLAMA_8B, GEMMA_4B, QWEN_4B, CacheShape(0, 64 * KIB, 4096), CacheShape(KIB, 64 * KIB, 16384)]


@pytest.fixture(autouse=True)
def any_address_space(monkeypatch):
    monkeypatch.setattr(context, "_can_map", lambda size: True)


def fitted(cache, free_bytes, positions=131072, requested=None, steady=None, sequences=16, **memory):
    spec = SimpleNamespace(cache=cache, max_position_embeddings=positions)
    capacity = plan_capacity(spec, requested, steady, None, sequences)
    limits = fit_context(spec, capacity, CPU_STEPS, [Memory(cache, free_bytes, **memory)])
    return limits, explain_cut(spec, capacity, limits)


@settings(max_examples=60)
@given(
    cache=st.sampled_from([*SHAPES, CacheShape(state_bytes=KIB * KIB)]),
    free_mib=st.integers(0, 2000) | st.integers(2000, 200_000),
    positions=st.sampled_from([500, 4096, 20000, 131072, 10_485_760]),
    on_gpu=st.booleans(),
)
def test_the_context_fits_and_a_cut_is_explained(cache, free_mib, positions, on_gpu):
    limits, note = fitted(cache, free_mib << 20, positions, on_gpu=on_gpu)
    assert min(positions, 1024) <= limits.max_positions <= min(positions, limits.pages * PAGE_TOKENS)
    assert cache_bytes(cache, limits) <= free_mib << 20 or limits.max_positions <= 1024
    assert bool(note) == (limits.max_positions < positions)
    assert not note or f"{limits.max_positions:,} tokens, not the model's {positions:,}" in note
    released = plan_capacity(SimpleNamespace(max_position_embeddings=positions), None, None, None, 16)
    if cache_bytes(cache, least_limits(cache, released, CPU_STEPS)) <= free_mib << 20:
        assert limits.max_positions >= min(positions, 8192)


@pytest.mark.parametrize("cache", SHAPES)
def test_with_enough_memory_the_context_is_the_models_own_and_windows_give_pages_back(cache):
    limits, note = fitted(cache, 64 * GIB)
    assert (limits.max_positions, note, bool(limits.window_pages)) == (131072, "", bool(cache.window))


def test_a_cut_gives_the_figures_and_the_way_out():
    limits, note = fitted(LLAMA_8B, 10 * GIB)
    assert limits.max_positions == 64512
    assert "would take 16.00 GiB, and there is room for 7.88" in note and "raise --ctx-size" in note


def test_a_cut_by_a_flag_names_the_flag():
    spec = SimpleNamespace(cache=LLAMA_8B, max_position_embeddings=131072)
    limits, _ = fitted(LLAMA_8B, 64 * GIB, allowed_bytes=4 * GIB)
    note = explain_cut(spec, plan_capacity(spec, None, None, None, 16), limits, ["--cpu-memory"])
    assert "raise --cpu-memory" in note and "close other programs" not in note


def test_a_long_context_costs_a_recurrent_model_no_slots():
    assert fitted(QWEN_4B, 16 * GIB, 262144)[0].slots == fitted(QWEN_4B, 16 * GIB, requested=8192)[0].slots


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("requested", [2048, 100_000])
def test_a_context_that_was_asked_for_is_kept_with_all_the_pages_that_fit(requested, on_gpu):
    limits, note = fitted(LLAMA_8B, 3 * GIB, requested=requested, on_gpu=on_gpu)
    spec = SimpleNamespace(cache=LLAMA_8B, max_position_embeddings=131072)
    expected = fit_limits(spec, plan_capacity(spec, requested, None, None, 16), CPU_STEPS, 3 * GIB)
    assert (replace(limits, promised_pages=0), limits.max_positions, note) == (expected, requested, "")
    assert limits.promised_pages * PAGE_TOKENS == requested


def test_a_rope_that_changes_with_length_keeps_its_short_context():
    limits, note = fitted(LLAMA_8B, 64 * GIB, steady=4096)
    assert limits.max_positions == 4096 and "short prompts too" in note


@pytest.mark.parametrize(
    ("free_gib", "options", "tokens", "taken_gib"),
    [
        (70, {}, 131072, 66),
        (16, {}, 97280, 12),
        (4, {}, 15360, 2),
        (1, {}, 8192, 1),
        (70, {"allowed_bytes": 4 * GIB}, 31744, 4),
        (70, {"sequences": 1}, 131072, 16),
    ],
)
def test_a_gpu_keeps_room_for_other_models(free_gib, options, tokens, taken_gib):
    limits, _ = fitted(LLAMA_8B, free_gib * GIB, on_gpu=True, **options)
    assert limits.max_positions == tokens
    assert 0.99 * taken_gib <= cache_bytes(LLAMA_8B, limits) / GIB <= taken_gib


def test_pages_stay_within_a_limit_on_the_address_space(monkeypatch):
    monkeypatch.setattr(context, "_can_map", lambda size: size <= 9 * GIB)
    limits, note = fitted(LLAMA_8B, 64 * GIB, weight_bytes=5 * GIB)
    assert cache_bytes(LLAMA_8B, limits) < 4 * GIB and note


def test_a_rotary_table_is_computed_as_far_as_it_is_used():
    rotary = Rotary((1.0, 0.01))
    tables = rotary_tables.RotaryTables(30000, lambda *shape: torch.full(shape, torch.nan))
    table = tables.of(rotary)
    for position, filled in [(8191, 8192), (8192, 16384), (5, 16384), (29999, 30000)]:
        tables.cover(Batch.of([Span([0], position, [0])]))
        assert table[filled:].isnan().all()
        torch.testing.assert_close(table[:filled], rotary_table(rotary, torch.arange(filled)))


@pytest.mark.parametrize(
    ("context_size", "limit", "advice"),
    [
        (256, None, "longest context that the model has"),
        (64, None, "256 .* --ctx-size"),
        (256, 64, "truncation"),
    ],
)
def test_a_prompt_that_is_too_long_is_told_what_would_help(context_size, limit, advice):
    blank = dict.fromkeys(
        ("name", "folder", "family", "format", "bits", "group_size", "kernels", "vocab_size")
    )
    info = ModelInfo(**blank, weight_bytes=0, context_size=context_size, max_context_size=256)
    engine = Engine(PagedRunner(max_positions=context_size), context_advice=info.context_advice)
    with pytest.raises(PromptTooLong, match=advice) as refusal:
        engine.submit(0, Request((1,) * 300, context_limit=limit))
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_a_model_with_ten_million_positions_loads_with_what_fits(tmp_path, monkeypatch, caplog):
    folder = build_model(tmp_path / "long", max_position_embeddings=10_485_760)
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda self: GIB)
    monkeypatch.setattr(rotary_tables, "BLOCK_POSITIONS", 16)
    with caplog.at_level(logging.WARNING):
        model = load_model(plan_of(folder, kernels="cpu", threads=1), sequences=16)
    info, tokens = model.info, list(range(1, 60))
    assert 131072 < info.context_size < info.max_context_size == 10_485_760
    assert info.context_note and info.context_note in caplog.text
    assert info.context_advice == info.context_note
    expected = logits_of(load(folder, "reference", context_size=64), tokens)
    assert logit_error(logits_of(model, tokens), expected) < 2e-2
