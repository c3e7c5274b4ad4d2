"""Telling a damaged model at once, and deleting a model and nothing else."""

import os
import shutil

import pytest
import torch

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.damage import find_damage
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.removal import remove_model
from tests.loaders.stores import cache_snapshot, model_folder, ollama_pull, put, shards, state_of
from tests.shared import shared_path


def test_no_whole_checkpoint_counts_as_damaged():
    models = local_models([shared_path("checkpoints")], ())
    assert len(models) > 15
    assert {find_damage(model.path, tokenizer="-ft-" not in model.name) for model in models} == {None}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin", "tokenizer.json"])
@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"version https://git-lfs"],
    ids=["cut", "empty", "pointer"],
)
def test_a_spoiled_file_is_named(scripted_model, tmp_path, name, spoil):
    folder = shutil.copytree(scripted_model, tmp_path / "model")
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save({"a": torch.ones(99)}, folder / name)
    assert find_damage(folder) is None
    (folder / name).write_bytes(spoil((folder / name).read_bytes()))
    assert str(folder / name) in find_damage(folder)


def test_one_whole_copy_is_enough_and_a_missing_part_is_damage(scripted_model, tmp_path):
    folder = shutil.copytree(scripted_model, tmp_path / "model")
    put(folder, "model-4bit.safetensors")
    assert find_damage(folder) is None
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer" in find_damage(folder) and not find_damage(folder, tokenizer=False)
    (folder / "model-4bit.safetensors").unlink()
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert "1 of the 2 shards" in find_damage(folder)


def remove(folders, name):
    listed = local_models(folders)
    remove_model(next(model for model in listed if model.name == name), folders[0], listed)


def test_a_model_goes_with_its_shards_and_the_folders_that_it_empties(tmp_path):
    put(tmp_path, *shards("repo/BF16/x-BF16", 3)[1:], "repo/x-Q8_0.gguf")
    model_folder(tmp_path / "org/name")
    remove([tmp_path], "repo:BF16")
    remove([tmp_path], "org/name")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "repo", tmp_path / "repo/x-Q8_0.gguf"]
    remove([tmp_path], "repo:Q8_0")
    assert list(tmp_path.iterdir()) == []


def test_a_link_goes_and_what_it_points_to_stays(tmp_path):
    models, outside = tmp_path / "models", model_folder(tmp_path / "outside/model").parent
    (model_folder(models / "holder") / "more").symlink_to(model_folder(outside / "more/.hidden").parent)
    (models / "folder").symlink_to(outside / "model")
    (models / "file.gguf").symlink_to(put(outside, "x.gguf"))
    before = state_of(outside)
    for name in ("holder", "folder", "file"):
        remove([models], name)
    assert list(models.iterdir()) == [] and state_of(outside) == before


def test_nothing_is_deleted_from_a_store_from_elsewhere_or_from_another_model(tmp_path, user_home):
    models, second = tmp_path / "models", tmp_path / "second"
    ollama_pull(user_home / ".ollama/models", "talker/1b", model=b"GGUF")
    put(user_home / ".lmstudio/models", "maker/studio/x-Q8_0.gguf")
    cache_snapshot(models, "Org/Cached", "a", {"x-Q8_0.gguf": b"GGUF"})
    cache_snapshot(model_folder(models / "caching") / ".cache", "Org/Name", "a", {"x.gguf": b"GGUF"})
    model_folder(second / "shelved")
    put(tmp_path, "away/x-Q8_0.gguf")
    (models / "linked").symlink_to(tmp_path / "away")
    put(model_folder(models / "both"), "x-Q8_0.gguf")
    put(models, "studio/maker/inner/x-Q8_0.gguf")
    put(
        user_home,
        ".lmstudio/settings.json",
        data=b'{"downloadsFolder": "%s"}' % os.fsencode(models / "studio"),
    )
    refusals = {
        "talker:1b": "belongs to Ollama",
        "maker/studio:Q8_0": "belongs to LM Studio",
        "Org/Cached:Q8_0": "belongs to Hugging Face",
        "caching": "another program's models",
        "studio/maker/inner:Q8_0": "another program's models",
        "shelved": "lies outside",
        "linked:Q8_0": "lies outside",
        "both": "both:Q8_0 has its files in both",
    }
    before = state_of(tmp_path), state_of(user_home)
    for name, reason in refusals.items():
        with pytest.raises(LoadError, match=reason):
            remove([models, second], name)
    assert (state_of(tmp_path), state_of(user_home)) == before
