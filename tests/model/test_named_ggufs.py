"""Real GGUFs, loaded by the names that their stores and folders give them."""

import json

import pytest

from halfbyte.modules.cli.main import main
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling
from halfbyte.modules.model.info import ChatDefaults
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.gguf_writer import tiny_llama
from tests.loaders.stores import cache_snapshot, ollama_pull, state_of
from tests.tiny_models import logits_of


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    contents = tiny_llama("Q8_0", width=64)
    contents.metadata |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    return contents.write(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def load(name, folder, **options):
    return load_model(
        plan_load(LoadOptions(model=str(name), model_dir=folder, kernels="reference", **options))
    )


def test_an_ollama_model_has_its_name_and_its_modelfile(gguf, user_home, tmp_path, caplog):
    params = {"temperature": 0.25, "repeat_penalty": 1.5, "stop": ["User:", "\ud800", 1], "num_ctx": 9}
    layers = {"model": gguf.read_bytes(), "system": b"the world", "params": json.dumps(params).encode()}
    ollama_pull(user_home / ".ollama/models", "poet/latest", **layers)
    before = state_of(user_home)
    model = load("poet", tmp_path)
    assert model.info.name == "poet:latest" and state_of(user_home) == before
    assert logits_of(model, [1, 5, 9]).equal(logits_of(load(gguf, tmp_path), [1, 5, 9]))
    penalty = {"repetition_penalty": 1.5, "repetition_penalty_range": 64}
    assert model.info.sampling_defaults == {"temperature": 0.25, "top_k": 7, **penalty}
    assert model.info.chat_defaults == ChatDefaults("the world", ("User:",))
    assert "Ollama's poet:latest: stop, num_ctx" in caplog.text

    engine, user = (
        Engine(model.runner, model.tokenizer, chat_defaults=model.info.chat_defaults),
        Message("user", "hi"),
    )
    assert "system\nthe world<|im_end|>" in engine.render(Request(Chat((user,)))).text
    assert "the world" not in engine.render(Request(Chat((Message("system", "mine"), user)))).text
    requests = [Request(Chat((user,))), Request(Chat((user,)), stop=("x",)), Request("text")]
    assert [each.with_chat_defaults(model.info.chat_defaults).stop for each in requests] == [
        ("User:",),
        ("x",),
        (),
    ]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, (1.05, 0)),  # the file's, which is transformers' and sees every token
        ({"repeat_penalty": 1.2}, (1.2, 64)),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, (1.2, 0)),
        ({"repeat_last_n": 0}, (1, 0)),
    ],
)
def test_a_modelfiles_penalty_sees_the_tokens_that_it_does_in_ollama(user_home, tmp_path, params, expected):
    contents = tiny_llama(width=64)
    contents.metadata["general.sampling.penalty_repeat"] = 1.05
    model = contents.write(tmp_path / "a.gguf").read_bytes()
    ollama_pull(user_home / ".ollama/models", "poet/latest", model=model, params=json.dumps(params).encode())
    used = Sampling(**load("poet", tmp_path).info.sampling_defaults)
    assert (used.repetition_penalty, used.repetition_penalty_range) == expected


def test_a_cached_snapshot_loads_under_its_id(scripted_model, tmp_path):
    files = {path.name: path.read_bytes() for path in scripted_model.iterdir()}
    cache_snapshot(tmp_path, "Org/Name", "a", files)
    cache_snapshot(tmp_path, "Org/Name", "b", files | {"model.safetensors": b"damaged"}, branch=None)
    assert load("Org/Name", tmp_path).info.name == "Org/Name"


def test_any_shard_loads_the_whole_split_under_one_name(tmp_path):
    tiny_llama("Q8_0", width=64).write(tmp_path / "repo/x-Q8_0.gguf", shards=2)
    for name in ("repo", "repo:q8_0", tmp_path / "repo/x-Q8_0-00002-of-00002.gguf"):
        assert load(name, tmp_path, bits=8).info.name == "repo:Q8_0"


def test_a_gguf_lends_its_tokenizer(gguf, scripted_model):
    lent = load(scripted_model, gguf.parent, tokenizer="tiny").tokenizer
    assert lent.encode("<|im_end|>") == load(gguf, gguf.parent).tokenizer.encode("<|im_end|>") == [1, 4]


@pytest.mark.slow
def test_every_command_takes_a_stores_name_and_a_second_folder(gguf, user_home, tmp_path, capsys):
    def run(*words):
        folders = [f"--model-dir={folder}" for folder in (tmp_path / "models", gguf.parent)]
        assert main([*map(str, words), *folders]) == 0
        return capsys.readouterr().out

    ollama_pull(user_home / ".ollama/models", "poet/1b", model=gguf.read_bytes())
    (text := tmp_path / "text.txt").write_text("hello the world " * 20)
    inspected = run("inspect", "poet:1b", "tiny.gguf", "--json").splitlines()
    assert [json.loads(line)["name"] for line in inspected] == ["poet:1b", "tiny"]
    bench = run(
        "bench", "poet:1b", "--prompt-tokens=4", "--new-tokens=2", "--repeats=1", "--threads=1", "--json"
    )
    assert json.loads(bench)["model"] == "poet:1b"
    run("convert", "poet:1b", "--to=float", "--dtype=fp32", "--tokenizer=tiny")
    flags = "--text", text, "--window=16", "--windows=2", "--kernels=reference", "--json"
    scores = json.loads(run("perplexity", "poet_1b-float", "--against=tiny", *flags))
    assert scores["against"] == "tiny" and scores["kl_divergence"] < 1e-3
