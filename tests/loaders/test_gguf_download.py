"""Downloads of one quantization, from a mock Hub."""

import json
import threading

import pytest
from huggingface_hub import scan_cache_dir

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.locate import find_model, find_tokenizer, list_models, locate_model
from halfbyte.modules.cli.flags import loading
from halfbyte.modules.cli.main import main
from tests.loaders.mock_hub import MockHub
from tests.loaders.stores import cache_snapshot, shards, state_of

FOUR, EIGHT, TWO = "x-Q4_K_M.gguf", "x-Q8_0.gguf", "x-UD-Q2_K_XL.gguf"
SPLIT = shards("BF16/x-BF16", 3)
SIZES = {TWO: 200, FOUR: 400, EIGHT: 800, "imatrix.gguf": 9} | dict.fromkeys(SPLIT, 600)
FILES = {name: name.encode().ljust(size) for name, size in SIZES.items()} | {"config.json": b"{}"}
FLOATS = {"config.json": b"{}", "model.safetensors": b"floats"}


@pytest.fixture
def hub(monkeypatch):
    with MockHub(dict(FILES)) as server:
        threading.Thread(target=server.serve_forever, args=[0.001], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
        server.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def download(models, *words):
    return main(["download", *words, "--model-dir", str(models)])


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("Org/Name", [FOUR]),
        ("Org/Name:latest", [FOUR]),
        ("Org/Name:q8_0", [EIGHT]),
        ("Org/Name:Q2_K_XL", [TWO]),
        ("Org/Name:BF16", SPLIT),
        (f"Org/Name/{EIGHT}", [EIGHT]),
        (f"Org/Name/{SPLIT[1]}", SPLIT),
        ("hf.co/Org/Name:Q8_0", [EIGHT]),
        (f"https://huggingface.co/Org/Name/blob/main/{SPLIT[0]}", SPLIT),
        (f"https://huggingface.co/Org/Name/resolve/main/{EIGHT}?download=true", [EIGHT]),
        (f"huggingface.co/Org/Name?show_file_info={EIGHT}", [EIGHT]),
        ("https://huggingface.co/Org/Name/tree/main/BF16", SPLIT),
    ],
)
def test_one_quantization_arrives_and_is_then_used_offline(hub, tmp_path, name, files):
    hub.page_size = 4
    found = locate_model(name, tmp_path)
    assert found.path == tmp_path / "Org_Name" / files[0] and [found.name] == list_models(tmp_path)
    assert contents(tmp_path / "Org_Name") == {file: FILES[file] for file in files}
    requests = hub.requests
    assert find_model(name, tmp_path) == found.path and download(tmp_path, name) == 0
    assert hub.requests == requests


@pytest.mark.parametrize(
    "name", ["Org/Name/../x.gguf", "Org/Name/a/.b/x.gguf", "Org/Name/x.bin", "https://example.com/a/b"]
)
def test_what_is_no_id_is_not_taken_for_one(name):
    assert HubModel.parse(name) is None


def test_an_interrupted_split_is_no_model_and_resumes_though_another_came_between(hub, tmp_path):
    hub.served[SPLIT[1]] = FILES[SPLIT[1]][:100]
    with pytest.raises(LoadError, match="run the same command to resume"):
        find_model("Org/Name:BF16", tmp_path)
    assert not (tmp_path / "Org_Name").exists()
    hub.served.clear()
    hub.fetches.clear()
    find_model("Org/Name:Q8_0", tmp_path)
    assert list_models(tmp_path) == ["Org_Name:Q8_0"]
    find_model("Org/Name:BF16", tmp_path)
    assert hub.fetches == [(EIGHT, 0), (SPLIT[1], 100), (SPLIT[2], 0)]
    assert contents(tmp_path / "Org_Name") == {name: FILES[name] for name in (EIGHT, *SPLIT)}
    assert not list(tmp_path.glob(".*.partial"))


def test_a_split_that_lost_a_shard_gets_it_again_and_keeps_only_good_ones(hub, tmp_path):
    first = find_model("Org/Name:BF16", tmp_path)
    first.unlink()
    (tmp_path / "Org_Name" / SPLIT[2]).write_bytes(b"of another commit")
    hub.fetches.clear()
    assert find_model("Org/Name:BF16", tmp_path) == first and hub.fetches == [(SPLIT[0], 0), (SPLIT[2], 0)]


def test_force_replaces_one_quantization_and_only_with_a_whole_one(hub, tmp_path):
    assert download(tmp_path, "Org/Name") == download(tmp_path, "Org/Name:Q8_0") == 0
    before, hub.files[EIGHT], hub.served[EIGHT] = contents(tmp_path / "Org_Name"), b"new", b"bad"
    assert download(tmp_path, "Org/Name:Q8_0", "--force") == 1 and contents(tmp_path / "Org_Name") == before
    hub.served.clear()
    assert download(tmp_path, "Org/Name:Q8_0", "--force") == 0
    assert contents(tmp_path / "Org_Name") == before | {EIGHT: b"new"}


@pytest.mark.parametrize("name", ["Org/Name:Q4_K", "Org/Name:F16", "Org/Name/mmproj-Q4_K_M.gguf"])
def test_an_unknown_tag_lists_the_quantizations(hub, tmp_path, name):
    hub.files["mmproj-Q4_K_M.gguf"] = b"a tower"
    with pytest.raises(LoadError, match=r"its quantizations are BF16, Q4_K_M, Q8_0, UD-Q2_K_XL$"):
        find_model(name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_split_that_the_repository_has_in_part_and_a_path_out_of_the_folder_are_not_fetched(hub, tmp_path):
    del hub.files[SPLIT[2]]
    hub.files["../x-Q5_0.gguf"] = b"x"
    for name, reason in (("BF16", f"lacks {SPLIT[2]}"), ("Q5_0", "no branch or quantization Q5_0")):
        with pytest.raises(LoadError, match=reason):
            find_model(f"Org/Name:{name}", tmp_path)
    assert hub.fetches == []


def test_one_mmproj_comes_with_the_first_quantization_and_goes_with_the_last(hub, tmp_path, capsys):
    hub.files |= {f"mmproj-x-{tag}.gguf": tag.encode() for tag in ("BF16", "f16", "Q8_0")}
    assert download(tmp_path, "Org/Name", "--list", "--json") == 0
    assert f'"size_bytes": {SIZES[FOUR] + 3}' in capsys.readouterr().out
    assert download(tmp_path, "Org/Name") == download(tmp_path, "Org/Name:Q8_0") == 0
    assert sorted(name for name, _ in hub.fetches) == ["mmproj-x-f16.gguf", FOUR, EIGHT]
    assert main(["remove", "Org_Name:Q8_0", "--yes", "--model-dir", str(tmp_path)]) == 0
    assert contents(tmp_path / "Org_Name").keys() == {FOUR, "mmproj-x-f16.gguf"}
    assert main(["remove", "Org_Name:Q4_K_M", "--yes", "--model-dir", str(tmp_path)]) == 0
    assert not (tmp_path / "Org_Name").exists()


def test_a_folder_comes_with_its_processors_settings(hub, tmp_path):
    hub.files = FLOATS | {"preprocessor_config.json": b"{}", "processor_config.json": b"{}"}
    assert contents(find_model("Org/Name", tmp_path)) == hub.files


def test_a_branch_wins_over_a_tag_and_may_hold_ggufs_itself(hub, tmp_path):
    hub.branches |= {"Q8_0": FLOATS, "v2": FILES}
    assert contents(find_model("Org/Name:Q8_0", tmp_path)) == FLOATS
    assert download(tmp_path, "Org/Name:Q8_0", "--branch", "v2") == 0
    assert list_models(tmp_path) == ["Org_Name_Q8_0", "Org_Name_v2:Q8_0"]
    requests = hub.requests
    for name in ("Org/Name:v2", f"hf.co/Org/Name/blob/v2/{EIGHT}"):
        assert find_model(name, tmp_path) == tmp_path / "Org_Name_v2" / EIGHT
    assert hub.requests == requests


def test_a_repository_of_both_kinds_keeps_them_apart(hub, tmp_path):
    hub.files |= FLOATS
    gguf = find_model("Org/Name:Q8_0", tmp_path)
    assert contents(find_model("Org/Name", tmp_path)) == FLOATS
    assert download(tmp_path, "Org/Name", "--force") == 0
    requests = hub.requests
    assert find_model("Org/Name:Q8_0", tmp_path) == gguf and hub.requests == requests


def test_a_tokenizer_inside_a_gguf_is_not_downloaded_unasked(hub, tmp_path):
    with pytest.raises(LoadError, match="download one first"):
        find_tokenizer("Org/Name", tmp_path)
    assert hub.fetches == [] and find_model("Org/Name", tmp_path) == find_tokenizer("Org/Name", tmp_path)


def test_the_list_has_each_quantizations_size_and_a_name_that_fetches_it(hub, tmp_path, capsys):
    assert download(tmp_path, "Org/Name", "--list", "--json") == 0
    offers = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(offer["label"], offer["size_bytes"], offer["is_default"]) for offer in offers] == [
        ("UD-Q2_K_XL", 200, False),
        ("Q4_K_M", 400, True),
        ("Q8_0", 800, False),
        ("BF16", 1800, False),
    ]
    assert hub.fetches == [] and find_model(offers[-1]["model"], tmp_path).name.startswith("x-BF16")
    hub.sizes[EIGHT] = 10**15
    assert download(tmp_path, "Org/Name", "--list") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "too much" in line] == [
        "Q8_0"
    ]


def test_a_cache_as_the_model_folder_is_read_and_left_as_it_was(hub, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    snapshot = cache_snapshot(cache, "Org/Name", "a", {FOUR: FILES[FOUR]})
    before = state_of(cache)
    monkeypatch.setattr(loading, "data_folder", lambda: tmp_path)
    assert find_model("Org/Name:Q4_K_M", cache) == snapshot / FOUR and hub.requests == 0
    assert download(cache, "Org/Name:Q8_0") == 0 and list_models(tmp_path / "models") == ["Org_Name:Q8_0"]
    report = scan_cache_dir(cache)
    assert state_of(cache) == before and len(report.repos) == 1 and not report.warnings


def test_bits_choose_what_is_listed_as_the_default_and_fetched_beside_another(hub, tmp_path, capsys):
    assert download(tmp_path, "Org/Name", "--list", "--gptq-bits", "8") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "default" in line] == ["Q8_0"]
    assert download(tmp_path, "Org/Name") == download(tmp_path, "Org/Name", "--gptq-bits", "8") == 0
    assert set(contents(tmp_path / "Org_Name")) == {FOUR, EIGHT}
