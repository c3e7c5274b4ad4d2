"""Models that Ollama, LM Studio, llama.cpp and the Hugging Face cache hold."""

import json
import os
import sys

import pytest

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.stores import known_stores
from halfbyte.loaders.sources.locate import as_listed, find_local, find_model, list_models, locate_model
from halfbyte.modules.cli.flags.loading import default_model_dir, model_dirs
from halfbyte.modules.cli.main import parse
from tests.loaders.stores import STUB, cache_snapshot, model_folder, ollama_pull, put, shards

FLOATS = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "tokenizer.json": b"{}",
    "model.safetensors": b"1",
}


def listed(*folders):
    return {model.name: model.path for model in local_models(folders) if not model.problem}


def test_the_tests_see_no_store_of_this_machine(tmp_path_factory):
    existing = [store.folder for store in known_stores() if store.folder.exists()]
    assert all(folder.is_relative_to(tmp_path_factory.getbasetemp()) for folder in existing)


def test_ollamas_models_go_by_its_names(user_home, tmp_path):
    store = user_home / ".ollama/models"
    small = ollama_pull(store, "llama3.2/1b", model=b"GGUF1", template=b"{{ .Prompt }}")
    large = ollama_pull(store, "llama3.2/latest", model=b"GGUF3", projector=b"GGUFp")
    ollama_pull(store, "llama3.2/3b", model=b"GGUF3")
    own = ollama_pull(store, "registry.ollama.ai/ann/poet/latest", model=b"GGUFa")
    hub = ollama_pull(store, "hf.co/Org/Name-GGUF/Q8_0", model=b"GGUFh")
    assert list(listed()) == [
        "ann/poet:latest",
        "hf.co/Org/Name-GGUF:Q8_0",
        "llama3.2:1b",
        "llama3.2:3b",
        "llama3.2:latest",
    ]
    for name, blob in {
        "llama3.2:1b": small,
        "Llama3.2:1B": small,
        "library/llama3.2:1b": small,
        "llama3.2": large,
        "registry.ollama.ai/library/llama3.2": large,
        "ann/poet": own,
        "hf.co/Org/Name-GGUF:q8_0": hub,
        "Org/Name-GGUF:Q8_0": hub,
    }.items():
        assert find_model(name, tmp_path) == blob, name
    assert locate_model("llama3.2", tmp_path).name == "llama3.2:latest"
    assert as_listed(locate_model(str(small), tmp_path), tmp_path).name == "llama3.2:1b"
    with pytest.raises(LoadError, match=r"give one of llama3\.2:1b, llama3\.2:3b, llama3\.2:latest$"):
        find_model("llama3.2:70b", tmp_path)


def test_what_ollama_holds_and_halfbyte_cannot_run_is_refused_by_name(user_home, tmp_path):
    store = user_home / ".ollama/models"
    good = ollama_pull(store, "good/latest", model=STUB)
    ollama_pull(store, "lora/latest", model=STUB, adapter=b"GGUFl")
    ollama_pull(store, "mlx/latest", tensor=b"1")
    ollama_pull(store, "old/latest", model=b"tjgg")
    ollama_pull(store, "cloud/latest")
    ollama_pull(store, "gone/latest", model=b"GGUFgone").unlink()
    put(user_home, "outside.gguf")
    layer = {"mediaType": "application/vnd.ollama.image.model"}
    damaged = [b"", b"\xff", b"[]", b"[" * 100_000, b'{"layers": 1}', b'{"layers": [1]}']
    for digest in ("../../../outside.gguf", f"sha256:{good.name[7:]}/../../../../outside.gguf", None):
        damaged.append(json.dumps({"layers": [layer | {"digest": digest}]}).encode())
    for number, data in enumerate(damaged):
        put(store, f"manifests/registry.ollama.ai/library/bad/{number}", data=data)
    assert listed() == {"good:latest": good}
    reasons = {
        "lora": "LoRA",
        "mlx": "not a GGUF",
        "old": "not a GGUF",
        "cloud": "no weights",
        "gone": "missing",
    }
    for name, reason in (reasons | {f"bad:{number}": "damaged" for number in range(len(damaged))}).items():
        with pytest.raises(LoadError, match=f"{name}.* {reason}"):
            find_model(name, tmp_path)


def test_lm_studios_ggufs_go_by_their_repositories_and_by_its_keys(user_home, tmp_path):
    models = user_home / ".lmstudio/models"
    four = put(models / "Org/Tiny-GGUF", "Tiny-Q4_K_M.gguf", "Tiny-Q8_0.gguf", "mmproj-Tiny-F16.gguf")
    model_folder(models / "mlx-community/Tiny-4bit")
    assert list(listed()) == ["Org/Tiny-GGUF:Q4_K_M", "Org/Tiny-GGUF:Q8_0"]
    for name in ("Org/Tiny-GGUF", "tiny", "tiny@q4_k_m", "hf.co/Org/Tiny-GGUF/blob/main/Tiny-Q4_K_M.gguf"):
        assert find_model(name, tmp_path) == four, name
    assert find_local("Org/Tiny-GGUF:Q6_K", tmp_path) is None  # so it is downloaded

    put(user_home, ".lmstudio-home-pointer", data=f"{tmp_path / 'moved'}\n".encode())
    put(
        tmp_path, "moved/settings.json", data=json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode()
    )
    put(tmp_path, "moved/models/A/B/b-Q8_0.gguf", "disk/C/D/d-Q8_0.gguf")
    assert {"A/B:Q8_0", "C/D:Q8_0"} < set(listed())


@pytest.mark.parametrize(
    ("variable", "inside"),
    [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub"), ("LLAMA_CACHE", "")],
)
def test_a_cache_is_where_its_variable_says(user_home, tmp_path, monkeypatch, variable, inside):
    snapshot = cache_snapshot(user_home / "moved" / inside, "Org/Name", "a", {"x-Q8_0.gguf": STUB})
    monkeypatch.setenv(variable, "~/moved")
    assert listed() == {"Org/Name:Q8_0": snapshot / "x-Q8_0.gguf"}


def test_ollamas_variable_and_its_store_as_a_model_folder(user_home, tmp_path, monkeypatch):
    blob = ollama_pull(tmp_path / "store", "a/b", model=STUB)
    assert listed() == {} and listed(tmp_path / "store") == {"a:b": blob}
    with pytest.raises(LoadError, match="give one of a:b"):
        find_model(str(tmp_path / "store"), tmp_path / "models")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert listed() == listed(tmp_path / "store") == listed(tmp_path) == {"a:b": blob}


def test_llama_cpps_flat_cache_serves_the_ids_that_filled_it(user_home, tmp_path):
    cache = user_home / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "llama.cpp"
    path = put(
        cache, "Org_Name_x-Q8_0.gguf", "Org_Name_x-Q8_0.gguf.etag", "Org_Name_x-Q4_0.gguf.downloadInProgress"
    )
    assert listed() == {"Org_Name_x-Q8_0": path}
    assert {find_model(name, tmp_path) for name in ("Org/Name", "Org/Name:Q8_0", "Org/Name/x-Q8_0.gguf")} == {
        path
    }


def test_a_cache_as_the_model_folder_gives_the_snapshot_of_each_branch(tmp_path):
    main = cache_snapshot(tmp_path, "Org/Name", "b", FLOATS)
    cache_snapshot(tmp_path, "Org/Name", "a", FLOATS, branch=None)
    cache_snapshot(tmp_path, "Org/Name", "c", FLOATS, branch=None)
    branch = cache_snapshot(tmp_path, "Org/Name", "d", FLOATS, branch="gptq/4bit")
    pinned = cache_snapshot(tmp_path, "gpt2", "e", FLOATS, branch=None)
    assert listed(tmp_path) == {"gpt2": pinned, "Org/Name": main, "Org/Name:gptq/4bit": branch}
    for name in (
        "Org/Name",
        "org/name",
        "Org/Name:main",
        "https://huggingface.co/Org/Name",
        "models--Org--Name",
    ):
        assert find_model(name, tmp_path) == main, name
    assert as_listed(locate_model(str(main), tmp_path), tmp_path).name == "Org/Name"


def test_quantizations_are_found_in_every_snapshot_and_the_current_one_wins(tmp_path):
    current = cache_snapshot(
        tmp_path, "Org/Name", "b", {"x-Q8_0.gguf": b"GGUF2", shards("x-F16", 2)[0]: STUB}
    )
    files = dict.fromkeys(["x-Q8_0.gguf", *shards("Q6_K/x-Q6_K", 2)], STUB)
    old = cache_snapshot(tmp_path, "Org/Name", "a", files, branch=None)
    assert listed(tmp_path) == {
        "Org/Name:Q6_K": old / "Q6_K/x-Q6_K-00001-of-00002.gguf",
        "Org/Name:Q8_0": current / "x-Q8_0.gguf",
    }


def test_only_whole_text_models_of_the_users_cache_are_listed(user_home, tmp_path):
    cache = user_home / ".cache/huggingface/hub"
    whole = cache_snapshot(cache, "Org/Whole", "a", FLOATS)
    cache_snapshot(cache, "Org/Bert", "a", FLOATS | {"config.json": b'{"architectures": ["BertModel"]}'})
    for absent in FLOATS:
        cache_snapshot(
            cache, f"Org/No-{absent}", "a", {name: FLOATS[name] for name in FLOATS if name != absent}
        )
    half = {name.replace("model", "model-00001-of-00002"): data for name, data in FLOATS.items()}
    cache_snapshot(cache, "Org/Half", "a", half)
    os.unlink((cache_snapshot(cache, "Org/Pruned", "a", FLOATS) / "model.safetensors").resolve())
    put(cache, "datasets--Org--Data/snapshots/a/x.gguf")
    assert listed() == {"Org/Whole": whole} and list_models(tmp_path / "models") == []


def test_our_download_and_a_path_keep_their_names_before_a_store(user_home, tmp_path, monkeypatch):
    cache = user_home / ".cache/huggingface/hub"
    cached = [cache_snapshot(cache, name, "a", FLOATS) for name in ("Org/Name", "Org/Path")]
    ours, here = model_folder(tmp_path / "models/Org_Name"), model_folder(tmp_path / "Org/Path")
    monkeypatch.chdir(tmp_path)
    names = ["Org/Name", "Org/Path", "Org/Name@huggingface", "Org/Path@huggingface"]
    assert [find_model(name, ours.parent) for name in names] == [ours, here, *cached]


def test_the_folder_that_is_written_to_is_never_a_store(user_home, tmp_path):
    def folders(*given):
        return model_dirs(parse(["download", "a/b", *(f"--model-dir={folder}" for folder in given)]))

    cache, ollama, own = tmp_path / "cache", tmp_path / "ollama", model_folder(tmp_path / "own/x").parent
    studio = put(user_home, ".lmstudio/models/a/b/c.gguf").parents[2]
    for each in (cache, own):
        cache_snapshot(each, "Org/Name", "a", FLOATS)
    ollama_pull(ollama, "a/b", model=STUB)
    assert folders(own, cache) == folders(cache, own) == (own, cache)
    assert folders(cache, ollama, studio) == (default_model_dir(), cache, ollama, studio)
    for inside in (studio / "a", ollama / "blobs", ollama / "manifests/new", studio / "a/not-there-yet"):
        assert folders(inside) == (default_model_dir(), inside)
