"""Models in the user's own folders: how they are listed, and what each name finds."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.local import walk
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.names import named
from halfbyte.loaders.sources.locate import find_model, list_models, locate_model
from halfbyte.loaders.sources.quantizations import by_default, group_ggufs, is_model_name, split_tag
from tests.gguf_writer import Contents
from tests.loaders.stores import model_folder, put, shards


@pytest.mark.parametrize(
    ("stem", "base", "tag"),
    [
        ("Llama-3.2-1B-Instruct-Q4_K_M", "Llama-3.2-1B-Instruct", "Q4_K_M"),
        ("mistral-7b-v0.1.Q5_0", "mistral-7b-v0.1", "Q5_0"),
        ("Qwen3-4B-UD-Q4_K_XL", "Qwen3-4B", "UD-Q4_K_XL"),
        ("QwQ-32B.i1-IQ2_XXS", "QwQ-32B.i1", "IQ2_XXS"),
        ("qwen2.5-0.5b-instruct-fp16", "qwen2.5-0.5b-instruct", "FP16"),
        ("gemma-3-4b-it_q4_0", "gemma-3-4b-it", "Q4_0"),
        ("gpt-oss-20b-mxfp4", "gpt-oss-20b", "MXFP4"),
        ("x-bf16-TQ1_0", "x-bf16", "TQ1_0"),
        ("seq2seq", "seq2seq", ""),
    ],
)
def test_a_name_gives_its_tag(stem, base, tag):
    assert split_tag(stem) == (base, tag)


def test_companions_are_told_from_models_with_such_words_in_their_names():
    companions = [
        "mmproj-F16",
        "x.MMPROJ-Q8_0",
        "imatrix_unsloth",
        "x-f16.imatrix",
        "mtp-x-Q8_0",
        "x-eagle3-F16",
    ]
    models = ["x-Q4_K_M-imatrix", "Qwen-MTP-Q4_K_M", "smtp-helper"]
    assert [name for name in companions + models if is_model_name(f"{name}.gguf")] == models


def test_the_default_is_q4_k_m_then_q8_0_then_the_nearest_to_four_bits():
    order = ["Q4_K_M", "Q8_0", "Q4_K_S", "IQ4_XS", "Q5_K_M", "Q6_K", "Q3_K_M", "Q2_K", "IQ1_S", "BF16", "F32"]
    assert [files.tag for files in by_default(group_ggufs(f"x-{tag}.gguf" for tag in order))] == order


def test_a_file_goes_by_its_name_or_path_with_or_without_its_suffix(tmp_path, monkeypatch):
    path = put(tmp_path, "models/Tiny-Q8_0.GGUF")
    assert list_models(path.parent) == ["Tiny-Q8_0"]
    for name in ("Tiny-Q8_0", "Tiny-Q8_0.GGUF", "Tiny-Q8_0.gguf", "tiny-q8_0", "Tiny:q8_0", "Tiny"):
        assert find_model(name, path.parent) == path
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (str(path), "models/Tiny-Q8_0", "~/models/Tiny-Q8_0.gguf", "./models/Tiny-Q8_0.GGUF"):
        assert find_model(name, tmp_path / "other") == path
    for name in ("models/typo.gguf", "models/sub/typo.gguf"):  # neither is asked of the Hub
        with pytest.raises(LoadError, match="give one of Tiny-Q8_0"):
            find_model(name, path.parent)


def test_a_split_is_one_model_and_a_missing_shard_is_named(tmp_path):
    names = shards("big-Q4_0", 3)
    put(tmp_path, *names)
    assert list_models(tmp_path) == ["big-Q4_0"]
    assert {locate_model(name, tmp_path).name for name in (*names, "big-Q4_0")} == {"big-Q4_0"}
    (tmp_path / names[0]).unlink()
    with pytest.raises(LoadError, match=f"{names[0]} is missing: it is shard 1 of 3"):
        find_model("big-Q4_0", tmp_path)


@pytest.fixture
def repository(tmp_path):
    files = ["x-Q8_0.gguf", "x-Q4_K_M.gguf", "x-UD-Q2_K_XL.gguf", "x-BF16.gguf", "mmproj-F16.gguf"]
    put(
        tmp_path / "repo",
        *files,
        *shards("Q6_K/x-Q6_K", 2),
        "x-F16/x-F16.gguf",
        "Q5_0/model.gguf",
        "config.json",
    )
    return tmp_path / "repo"


def test_a_folder_of_quantizations_has_a_default_and_tags(repository):
    models = repository.parent
    tags = ["BF16", "F16", "Q4_K_M", "Q5_0", "Q6_K", "Q8_0", "UD-Q2_K_XL"]
    assert list_models(models) == [f"repo:{tag}" for tag in tags]
    for start, folder in (("repo", models), (str(repository), models / "absent")):
        for end, file in {
            "": "x-Q4_K_M.gguf",
            "/": "x-Q4_K_M.gguf",
            ":q8_0": "x-Q8_0.gguf",
            ":Q2_K_XL": "x-UD-Q2_K_XL.gguf",
            ":F16": "x-F16/x-F16.gguf",
            ":Q6_K": "Q6_K/x-Q6_K-00001-of-00002.gguf",
            "/Q6_K": "Q6_K/x-Q6_K-00001-of-00002.gguf",
            "/x-Q8_0": "x-Q8_0.gguf",
        }.items():
            assert find_model(start + end, folder) == repository / file, start + end
        with pytest.raises(LoadError, match=r"has no Q4_K; its quantizations are .*Q4_K_M"):
            find_model(f"{start}:Q4_K", folder)
        assert find_model(start, folder, WeightChoice(bits=8)).name == "x-Q8_0.gguf"
        assert find_model(start, folder, WeightChoice(bits=0)).name == "x-BF16.gguf"


def test_a_relative_path_with_a_tag_is_not_taken_for_a_hub_id(repository, monkeypatch):
    monkeypatch.chdir(repository.parents[1])
    name = f"{repository.parent.name}/repo:Q8_0"
    assert find_model(name, repository / "absent") == repository / "x-Q8_0.gguf"


def test_a_folder_with_other_weights_too_loads_those(repository):
    beside = put(repository.parent, "repo-4bit.pt")
    assert find_model("repo", repository.parent) == repository
    beside.rename(repository / "model.safetensors")
    assert find_model("repo", repository.parent) == find_model(str(repository), repository) == repository
    assert list_models(repository.parent)[:2] == ["repo", "repo:BF16"]
    assert find_model("repo:Q8_0", repository.parent).name == "x-Q8_0.gguf"


def test_a_folder_of_different_models_is_not_guessed_at(tmp_path):
    put(tmp_path, "all/llama-Q4_K_M.gguf", "all/qwen-Q8_0.gguf")
    assert list_models(tmp_path) == ["all/llama-Q4_K_M", "all/qwen-Q8_0"]
    with pytest.raises(LoadError, match="give one of all/llama-Q4_K_M, all/qwen-Q8_0"):
        find_model("all", tmp_path)
    assert find_model("qwen-Q8_0.gguf", tmp_path) == tmp_path / "all/qwen-Q8_0.gguf"


@pytest.mark.parametrize("marks", [{"general.architecture": "clip"}, {"general.type": "adapter"}])
def test_a_companion_is_known_under_any_name(tmp_path, marks):
    metadata = {"general.architecture": "llama"} | marks
    Contents(metadata, {"a": np.zeros(8, np.float32)}).write(tmp_path / "x/x-Q4_K_M.gguf")
    model = put(tmp_path, "x/x-Q8_0.gguf")
    assert list_models(tmp_path) == ["x:Q8_0"] and find_model("x", tmp_path) == model


def test_nested_folders_are_walked_past_loops_and_what_cannot_be_read(tmp_path, monkeypatch):
    model_folder(tmp_path / "org/name")
    model_folder(tmp_path / "org/name/checkpoint-500")
    put(
        tmp_path,
        "a/b/c/tiny.gguf",
        "app/settings/config.json",
        ".trash/x.gguf",
        "locked/x.gguf",
        "1/2/3/4/5/6/x.gguf",
    )
    (tmp_path / "a/b/up").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to("self")
    (tmp_path / "gone.gguf").symlink_to("absent")
    os.mkfifo(tmp_path / "pipe.gguf")
    scandir = os.scandir

    def refusing(path):  # permissions would not stop root
        if path.name == "locked":
            raise PermissionError
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        assert list_models(tmp_path) == ["a/b/c", "org/name"]
    assert find_model("org/name", tmp_path) == tmp_path / "org/name"
    assert find_model("1/2/3/4/5/6", tmp_path).name == "x.gguf"


def test_a_huge_folder_does_not_hide_the_models_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(walk, "MAX_ENTRIES", 20)
    put(tmp_path, *(f"data/{number}.txt" for number in range(30)), "data/deep/x.gguf", "top.gguf")
    model_folder(tmp_path / "last")
    assert list_models(tmp_path) == ["last", "top"]


def test_models_of_the_same_name_are_all_reachable(tmp_path):
    first, second = tmp_path / "one", tmp_path / "two"
    paths = {
        "x": model_folder(first / "x"),
        "x.gguf": put(first, "x.gguf"),
        "y": put(first, "y.gguf"),
        "x@2": model_folder(second / "x"),
        "y@2": model_folder(second / "y"),
        "z": model_folder(second / "z"),
    }
    folders = [first, second, first, second / "z/.."]
    assert list_models(folders) == list(paths)
    assert {name: find_model(name, folders) for name in paths} == paths


PARTS = st.sampled_from(
    ["a", "A", "a-Q8_0", "Q8_0", "a:Q8_0", "a@2", "a_a", "b-F16", "a.gguf", "a-00001-of-00001"]
)
FILES = st.tuples(st.sampled_from("12"), st.lists(PARTS, min_size=1, max_size=3), st.booleans())


@settings(max_examples=40)
@given(st.lists(FILES, max_size=8), st.lists(st.text("a/.:@~\0Q8_0", max_size=8), max_size=5))
def test_every_model_has_a_name_that_finds_it_and_no_name_leaves_the_listing(tmp_path_factory, files, names):
    root = tmp_path_factory.mktemp("any")
    folders = [root / "1", root / "2"]
    for folder, parts, is_gguf in files:
        path = root.joinpath(folder, *parts)
        try:
            put(path.parent, f"{path.name}.gguf") if is_gguf else model_folder(path)
        except OSError:  # a file has a folder's name
            continue
    models = local_models(folders)
    assert all(find_model(model.name, folders) == model.path for model in models)
    assert {model.path for model in models if model.gguf} == set(filter(os.path.isfile, root.rglob("*.gguf")))
    for name in names:
        try:
            assert named(models, name) in (None, *models)
        except LoadError as error:
            assert "several models" in str(error)
