"""A model's own draft head beside the prompt cache, an 8-bit KV cache, adapters, pictures and --cpu-moe."""

from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.cpu import CpuBackend
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.engine.cache.disk.opening import open_store
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.model import load as load_module
from halfbyte.modules.model.cpu_experts import CpuExpertsBackend
from halfbyte.modules.model.options import PromptCache
from tests.draft_heads import add_head, copied, watch_guesses
from tests.engine import test_pictures as pictures
from tests.engine.fakes import always_draft, drain, scores_of
from tests.engine.test_draft_head import FOLDER, TEXT, ask
from tests.scale.steps import plan_of
from tests.tiny_adapters import build_adapter
from tests.tiny_seers import build_seer

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Loads a model anew. It gives the requests' scores and reused tokens, and the head's logits by place."""
    always_draft(monkeypatch)
    seen = watch_guesses(monkeypatch)

    def once(folder, requests, head=True, **options):
        plan = plan_of(folder, kernels="cpu", threads=1, context_size=512, **options)
        model = load_module.load_model(plan, sequences=4, draft_head=head)
        engine = Engine(
            model.runner,
            model.tokenizer,
            speculate=2 * head,
            draft=model.draft_head,
            tower=model.tower,
            adapters=model.adapters,
            disk=open_store(PromptCache(tmp_path / "cache", 2**30), model),
        )
        seen.clear()
        for request_id, request in enumerate(requests):
            engine.submit(request_id, request)
        replies = [events for _, events in sorted(drain(engine).items())]
        engine.saver.finish()
        guessed = {(own.request_id, known, *earlier): logits for own, known, earlier, logits in seen}
        return list(map(scores_of, replies)), [events[-1].timings.cache_n for events in replies], guessed

    return once


def check(serve, folder, requests, **options):
    """The head changes no score, reads no page that lacks its keys, and guesses alike after a restart."""
    expected, _, _ = serve(folder, requests, head=False, **options)
    scores, reused, guessed = serve(folder, requests, **options)
    assert scores == expected and not any(reused)
    scores, reused, again = serve(folder, requests, **options)
    assert scores == expected and all(reused)
    both = guessed.keys() & again.keys()
    assert {place[0] for place in both} == set(range(len(requests)))
    assert all(torch.equal(guessed[place], again[place]) for place in both)
    return expected


@pytest.mark.parametrize("kv_bits", [8, 16])
def test_with_either_kv_cache(serve, kv_bits):
    check(serve, FOLDER, [ask(TEXT[:100], 6), ask(TEXT[100:170], 9)], kv_bits=kv_bits)


def test_a_pages_keys_do_not_depend_on_the_token_after_it(serve, tmp_path):
    later = [ask((*TEXT[:64], 7, 8), 4)]
    _, _, expected = serve(FOLDER, later)
    (tmp_path / "cache").rename(tmp_path / "earlier")
    serve(FOLDER, [ask(TEXT[:90], 1)])
    _, reused, guessed = serve(FOLDER, later)
    assert reused == [64] and guessed.keys() == expected.keys()
    assert all(torch.equal(guessed[place], logits) for place, logits in expected.items())


def test_with_an_adapter_beside_the_plain_model(serve, tmp_path):
    add_head(folder := copied("qwen3_5_moe", tmp_path))
    build_adapter(tmp_path / "tuned", folder, target_modules=["q_proj", "o_proj", "out_proj", "lm_head"])
    tuned = replace(plain := ask(TEXT[:100], 6), adapter=LocalAdapter("tuned", tmp_path / "tuned"))
    first, second = check(serve, folder, [plain, tuned])
    assert first != second
    build_adapter(tmp_path / "tuned", folder, 1, target_modules=["q_proj", "o_proj", "out_proj", "lm_head"])
    assert serve(folder, [plain, tuned])[1] == [96, 0]


def test_with_pictures(serve, tmp_path):
    add_head(folder := build_seer(tmp_path / "seer", "qwen3_5"))
    messages = [pictures.about(data, "What is it? " * 10) for data in (pictures.FIRST, pictures.TALL)]
    check(serve, folder, [pictures.ask(each, tokens=40) for each in messages])


def test_with_the_experts_on_another_backend(serve, tmp_path, monkeypatch):
    add_head(folder := copied("qwen3_5_moe", tmp_path))
    requests = [ask(TEXT[:100], 6), ask(TEXT[100:170], 9)]
    _, _, expected = serve(folder, requests)
    backend = CpuExpertsBackend(CpuBackend(1), CpuBackend(1))
    monkeypatch.setattr(load_module, "choose_backend", lambda *choice: backend)
    check(serve, folder, requests)
    _, _, guessed = serve(folder, requests)
    first = min(expected)
    torch.testing.assert_close(guessed[first], expected[first], atol=1e-3, rtol=1e-3)
