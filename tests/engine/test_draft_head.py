"""A model's own draft head: its arithmetic, its pages, and how it is loaded."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Pass
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model import load as load_module
from halfbyte.modules.model.draft import choose_draft
from halfbyte.modules.model.info import HeadShares
from halfbyte.modules.model.offload import OffloadRunner
from tests import tiny_models
from tests.draft_heads import PlainHead, copied, errors_of, load, watch_guesses, with_experts
from tests.engine.fakes import always_draft, drain, run, scores_of, text_of, without_lookup
from tests.gguf_writer import Contents
from tests.scale.steps import lazy_model
from tests.server_process import ServerProcess
from tests.shared import shared_path
from tests.tiny_models import edit_json, edit_tensors

FOLDER, GGUF = shared_path("families/qwen3_5"), shared_path("families/qwen3_5-F16.gguf")
TEXT = tuple(np.random.default_rng(0).integers(5, 490, 200).tolist())


def ask(prompt, tokens, temperature=1.0):
    return Request(prompt, tokens, Sampling(seed=1, temperature=temperature), ignore_eos=True, logprobs=0)


def engine_of(model, speculate=3):
    return Engine(model.runner, speculate=speculate, draft=model.draft_head)


def together(engine, requests):
    for request_id, request in enumerate(requests):
        engine.submit(request_id, request)
    return [scores_of(events) for _, events in sorted(drain(engine).items())]


def as_gptq(tmp_path):
    """The dense model with a head of 4 bits, and the same with those weights as floats."""
    packed, floats = copied("qwen3_5", tmp_path / "packed"), copied("qwen3_5", tmp_path / "floats")
    stored, values = {}, {}
    for name, weight in load_file(FOLDER / "model.safetensors").items():
        if name.startswith("mtp.") and weight.ndim == 2:
            (outputs, inputs), module = weight.shape, name.removesuffix(".weight")
            codes = (weight.float() * 32).round().clamp(-8, 7).int()
            words = ((codes.T + 8).reshape(-1, 8, outputs) << torch.arange(0, 32, 4)[:, None]).sum(1)
            values[name], stored[name] = codes / 32, None
            stored[f"{module}.qweight"] = words.int().contiguous()
            stored[f"{module}.qzeros"] = torch.full((inputs // 32, outputs // 8), 0x77777777).int()
            stored[f"{module}.scales"] = torch.full((inputs // 32, outputs), 1 / 32).half()
    edit_tensors(packed / "model.safetensors", stored)
    edit_json(packed / "quantize_config.json", bits=4, group_size=32)
    edit_tensors(floats / "model.safetensors", values)
    return floats, packed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        ("folder", "reference"),
        ("gguf", "cpu"),
        ("gptq", "reference"),
        ("experts", "cpu"),
        ("experts' gguf", "reference"),
    ],
)
def test_the_heads_logits_are_those_of_plain_torch(case, kernels, tmp_path, monkeypatch):
    folder, path = FOLDER, GGUF if case == "gguf" else FOLDER
    if case == "gptq":
        folder, path = as_gptq(tmp_path)
    elif "experts" in case:
        folder, gguf = with_experts(tmp_path)
        path = gguf if "gguf" in case else folder
    always_draft(monkeypatch)
    seen = watch_guesses(monkeypatch)
    together(engine_of(load(path, kernels)), [ask(TEXT[:9], 4), ask(TEXT[9:14], 6)])
    assert {len(guesses) for _, _, guesses, _ in seen} == {0, 1, 2}
    assert errors_of(seen, PlainHead(folder)).max() < 0.01


@pytest.fixture(scope="module")
def foreseeing(tmp_path_factory):
    """A model that mostly counts upwards, and whose head mostly knows that."""
    folder = copied("qwen3_5", tmp_path_factory.mktemp("foreseeing"))
    tensors = load_file(folder / "model.safetensors")
    table = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    changes = {
        "model.language_model.embed_tokens.weight": 40 * table,
        "lm_head.weight": table.roll(1, 0) / 7,
        "mtp.fc.weight": 40 * torch.eye(64, 128) + tensors["mtp.fc.weight"],
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(64),
        "mtp.norm.weight": tensors["model.language_model.norm.weight"].clone(),
    }
    edit_tensors(folder / "model.safetensors", changes)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("guesses_well", [False, True])
def test_its_pages_outlast_chunks_reuse_preemption_and_wrong_guesses(guesses_well, foreseeing, monkeypatch):
    folder = foreseeing if guesses_well else FOLDER
    model, plain = load(folder, max_rows=24), tiny_models.load(folder, "cpu", threads=1).runner
    model.runner.limits = replace(model.runner.limits, pages=8)
    first = [ask(TEXT[:90], 8)]
    crowd = [ask(TEXT[:90] + TEXT[index : index + 4], 40) for index in range(2)] + [ask(TEXT[100:150], 20)]
    expected = [together(Engine(plain), requests) for requests in (first, crowd)]

    always_draft(monkeypatch)
    seen, engine = watch_guesses(monkeypatch), engine_of(model, speculate=2)
    assert [together(engine, requests) for requests in (first, crowd)] == expected
    activity = engine.take_activity()
    assert activity.preemptions and activity.cached_tokens
    kept = {own.tokens[known] == guesses[0] for own, known, guesses, _ in seen if guesses}
    assert False in kept and (True in kept or not guesses_well)
    assert errors_of(seen, PlainHead(folder)).max() < 0.01


def passes_of(model, patch):
    kinds, forward = [], model.runner.forward
    patch.setattr(model.runner, "forward", lambda batch: kinds.append(batch.kind) or forward(batch))
    return kinds


@pytest.mark.parametrize(("bits", "on_gpu"), [(None, False), (4, False), (None, True)])
def test_a_good_head_saves_steps_and_changes_no_score(foreseeing, bits, on_gpu, monkeypatch):
    requests = [ask(TEXT[:9], 40, 0), ask(TEXT[9:20], 40, 0.6)]
    expected = together(Engine(tiny_models.load(foreseeing, "cpu", threads=1, bits=bits).runner), requests)
    model = load(foreseeing, bits=bits)
    model.runner.profile = replace(model.runner.profile, row_cost=0.1, logits_on_gpu=on_gpu)
    kinds = passes_of(model, monkeypatch)
    engine = Engine(model.runner, speculate=7, draft=HeadShares(0.1, 0))  # as in a model of many layers
    assert together(engine, requests) == expected
    assert kinds.count(Pass.MODEL) < 25


def test_a_poor_head_is_soon_given_up(monkeypatch):
    without_lookup(monkeypatch)
    model = load(FOLDER)
    kinds = passes_of(model, monkeypatch)
    run(engine_of(model, speculate=7), ask(TEXT[:9], 100))
    assert 0 < len(kinds) - kinds.count(Pass.MODEL) < 15


def test_an_offloaded_model_guesses_the_same(monkeypatch):
    always_draft(monkeypatch)
    seen, backend, whole = watch_guesses(monkeypatch), CpuBackend(1), load(FOLDER)
    lazy = lazy_model(FOLDER)
    load_module._add_draft_head(lazy, backend, ranks=1)
    stages = [(backend, layers) for layers in (range(0), range(1), range(1, 4))]
    for runner in (whole.runner, OffloadRunner(lazy, stages, Limits(32, 256, 8, slots=8))):
        run(Engine(runner, speculate=3, draft=whole.draft_head), ask(TEXT[:40], 6))
    first, second = torch.stack([logits for *_, logits in seen]).chunk(2)
    assert torch.equal(first, second)


def test_it_adds_its_own_weights_and_cache_alone_and_only_if_asked_for(caplog):
    caplog.set_level(logging.INFO)
    with_head, without = load(GGUF, "reference"), tiny_models.load(GGUF)
    own = [one.data for name, one in Contents.read(GGUF).tensors.items() if name.startswith("blk.4.")]
    added = with_head.runner.weight_bytes - without.runner.weight_bytes
    assert added == sum(values.nbytes for values in own if values.ndim == 2)
    assert with_head.draft_head == HeadShares((added + 512 * 64 * 2) / with_head.runner.weight_bytes, 0)
    assert with_head.runner.spec.cache.full_bytes == 2 * without.runner.spec.cache.full_bytes
    assert choose_draft(None, without) is None and "draft head" not in caplog.text
    assert choose_draft(None, with_head) and "own draft head" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("mtp.fc.weight", None, "mtp.fc"),
        ("mtp.pre_fc_norm_hidden.weight", torch.ones(63), "has shape [63]"),
        ("mtp.layers.0.mlp.up_proj.weight", torch.full((96, 64), torch.nan), "up_proj is damaged"),
    ],
)
def test_a_model_loads_without_a_damaged_head(name, value, reason, tmp_path, caplog):
    folder = copied("qwen3_5", tmp_path)
    edit_tensors(folder / "model.safetensors", {name: value})
    model = load(folder)
    assert model.draft_head is None and "is not used" in caplog.text and reason in caplog.text
    assert model.runner.spec == tiny_models.load(FOLDER).runner.spec


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("blk.4.nextn.enorm", "blk.4.other", "no tensor blk.4.nextn.enorm"), ("blk.4.", "mtp.", "Ollama's")],
)
def test_a_gguf_loads_without_a_head_that_cannot_be_read(old, new, reason, tmp_path, caplog):
    contents = Contents.read(GGUF)
    contents.tensors = {name.replace(old, new): one for name, one in contents.tensors.items()}
    assert load(contents.write(tmp_path / "model.gguf")).draft_head is None
    assert reason in caplog.text


def test_a_model_with_no_head_gets_no_warning_and_a_split_one_does(caplog):
    assert load(shared_path("families/qwen3_5_moe")).draft_head is None and "draft head" not in caplog.text
    assert load_module._add_draft_head(lazy_model(FOLDER, ranks=2), CpuBackend(1), ranks=2) is None
    assert "--tensor-parallel" in caplog.text


@pytest.mark.slow
def test_the_server_uses_the_head_unasked_and_gives_the_same_text(foreseeing):
    model = tiny_models.load(foreseeing, "cpu", threads=1)
    events = run(Engine(model.runner, model.tokenizer), Request("The", 30, Sampling(seed=5)))
    with ServerProcess("--model", foreseeing, "--cpu", "--threads", "1", "--nowebui") as server:
        reply = server.http.post("/v1/completions", json={"prompt": "The", "max_tokens": 30, "seed": 5})
        assert reply.json()["choices"][0]["text"] == text_of(events)
        assert "own draft head" in server.log
