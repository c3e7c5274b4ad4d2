"""What the commands make of an embedder or a reranker."""

import json

import pytest

from halfbyte.modules.cli.main import main
from tests.tiny_retrievers import POSITIONS, build_embedder, build_reranker


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrievers")
    build_embedder(root / "bert")
    (root / "bert/sentence_bert_config.json").write_text('{"max_seq_length": 100}')
    build_embedder(root / "qwen", "qwen3")
    build_reranker(root / "roberta", "roberta")
    (root / "text.txt").write_text("The quick brown fox. " * 500)
    return root


@pytest.mark.parametrize(
    ("name", "task", "tokens"),
    [("bert", "embed", 100), ("qwen", "embed", 1024), ("roberta", "rerank", POSITIONS)],
)
def test_inspect_gives_the_task_and_the_length(models, capsys, name, task, tokens):
    assert run("inspect", models / name, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["task"], found["context_size"], found["native"], found["layers"]) == (task, tokens, True, 2)
    assert found["weights_bytes"] == pytest.approx(found["size_bytes"], rel=0.2)


@pytest.mark.parametrize("name", ["bert", "qwen"])
@pytest.mark.parametrize(
    "command", ["quantize --out out", "convert --to float --out out", "perplexity --text text.txt", "bench"]
)
def test_commands_for_chat_models_say_what_it_is(models, capsys, monkeypatch, name, command):
    monkeypatch.chdir(models)
    assert run(*command.split(), models / name) != 0
    assert "is an embedding model" in capsys.readouterr().err
    assert not (models / "out").exists()
