import io
import json
import os

import pytest

from halfbyte.modules.cli.main import main
from tests.loaders.stores import STUB, cache_snapshot, model_folder, ollama_pull, put, shards, state_of

MIB = 2**20


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def models(tmp_path, user_home):
    """A model folder, with links to `outside` beside it, and two stores in the home folder."""
    models, outside = tmp_path / "models", tmp_path / "outside"
    model_folder(models / "Org_Plain")
    put(models / "Org_Plain", "own.dat", data=bytes(3 * MIB))
    put(models / "repo", "llama-Q4_K_M.gguf", *shards("llama-Q8_0", 2))
    model_folder(outside / "far")
    put(outside / "far", "far.dat", data=bytes(5 * MIB))
    model_folder(outside / "many/deep")
    (models / "linked").symlink_to(outside / "far")
    (models / "org").symlink_to(outside / "many")
    (models / "Org_Plain/soft").symlink_to(outside / "far/far.dat")
    (models / "Org_Plain/hard").hardlink_to(outside / "far/far.dat")
    ollama_pull(user_home / ".ollama/models", "tiny/latest", model=STUB)
    cache_snapshot(user_home / ".cache/huggingface/hub", "Org/Cached", "a", {"c-Q8_0.gguf": STUB})
    return models


@pytest.fixture
def halfbyte(models, capsys):
    def run(*words):
        status = main([*map(str, words), "--model-dir", str(models)])
        return status, *capsys.readouterr()

    return run


def listed(halfbyte):
    return {entry["name"]: entry for entry in map(json.loads, halfbyte("list", "--json")[1].splitlines())}


def test_list_shows_every_model_with_its_size_and_place(halfbyte, models):
    found = listed(halfbyte)
    assert {name: entry["store"] for name, entry in found.items()} == {
        **dict.fromkeys(["linked", "org/deep", "Org_Plain", "repo:Q4_K_M", "repo:Q8_0"]),
        **{"tiny:latest": "Ollama", "Org/Cached:Q8_0": "Hugging Face"},
    }
    assert found["repo:Q8_0"]["size_bytes"] == 2 * len(STUB)
    header, *rows = (line.split() for line in halfbyte("list")[1].splitlines())
    assert header == ["NAME", "TASK", "SIZE", "WHERE"] and [row[0] for row in rows] == list(found)
    assert ["Org_Plain", "generate", "8.0", "MiB", str(models)] in rows


def test_list_shows_an_adapter(halfbyte, models):
    (models / "pirate").mkdir()
    (models / "pirate" / "adapter_config.json").write_text("{}")
    (models / "pirate" / "adapter_model.safetensors").write_bytes(bytes(8))
    entry = listed(halfbyte)["pirate"]
    assert (entry["task"], entry["size_bytes"]) == ("adapter", 10)


def test_list_says_what_cannot_load_and_prints_no_escape_sequence(halfbyte, models):
    put(models, "\x1b[2Jcut-00001-of-00002.gguf")
    out = halfbyte("list")[1]
    assert "\x1b" not in out and "\\x1b[2Jcut" in out and "shard 2 of 2" in out


@pytest.mark.parametrize(
    ("typed", "gone", "freed"),
    [
        ("Org_Plain", "Org_Plain", "3.0 MiB"),
        ("org/plain", "Org_Plain", "3.0 MiB"),  # the id that downloaded it
        ("models/Org_Plain/", "Org_Plain", "3.0 MiB"),
        ("repo:q8_0", "repo:Q8_0", "0.0 MiB"),
        ("models/repo/llama-Q8_0-00002-of-00002.gguf", "repo:Q8_0", "0.0 MiB"),
        ("models/linked/", "linked", "0.0 MiB"),
    ],
)
def test_remove_takes_one_model_and_says_what_that_frees(halfbyte, tmp_path, monkeypatch, typed, gone, freed):
    monkeypatch.chdir(tmp_path)
    before, outside = listed(halfbyte), sorted((tmp_path / "outside").rglob("*"))
    assert halfbyte("remove", typed, "--yes") == (0, f"Removed {gone}, which freed {freed}\n", "")
    assert listed(halfbyte).keys() == before.keys() - {gone}
    assert sorted((tmp_path / "outside").rglob("*")) == outside
    assert os.path.getsize(tmp_path / "outside/far/far.dat") == 5 * MIB


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("tiny", "belongs to Ollama"),
        ("Org/Cached", "belongs to Hugging Face"),
        ("org/deep", "lies outside"),
        ("repo", "give one of repo:Q4_K_M, repo:Q8_0"),
        *((typed, "no model") for typed in ("", ".", "..", "models", "outside/far", "../outside/far", "org")),
        ("models/Org_Plain/config.json", "no model"),
    ],
)
def test_remove_refuses_what_is_not_one_model_of_ours(
    halfbyte, tmp_path, user_home, monkeypatch, typed, reason
):
    monkeypatch.chdir(tmp_path)
    before = state_of(tmp_path), state_of(user_home)
    status, _, err = halfbyte("remove", typed, "--yes")
    assert status == 1 and reason in err
    assert (state_of(tmp_path), state_of(user_home)) == before


@pytest.mark.parametrize(
    ("stdin", "status"),
    [
        (Terminal("Y\n"), 0),
        (Terminal("\n"), 1),
        (Terminal("no\n"), 1),
        (Terminal(""), 1),
        (io.StringIO("y\n"), 2),
    ],
)
def test_remove_asks_first(halfbyte, models, monkeypatch, stdin, status):
    monkeypatch.setattr("sys.stdin", stdin)
    result, _, err = halfbyte("remove", "Org_Plain")
    assert (result, (models / "Org_Plain").exists()) == (status, bool(status))
    question = f"the folder {models / 'Org_Plain'}, with all that is in it? That frees 3.0 MiB"
    assert (question if stdin.isatty() else "--yes") in err
