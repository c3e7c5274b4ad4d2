"""Downloads, from a mock Hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.hub import http as hub_http
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.locate import find_model, find_tokenizer, list_models
from halfbyte.modules.cli.main import main
from tests.loaders.mock_hub import MockHub
from tests.server_process import CHECKOUT, wait_until

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def index_of(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


WANTED = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    INDEX: index_of(FIRST, SECOND),
    FIRST: b"a" * 1000,
    SECOND: bytes(range(200)) * 10,
}
UNWANTED = dict.fromkeys(["pytorch_model.bin", "tf_model.h5", "modeling.py", "onnx/config.json"], b"x")


@pytest.fixture
def hub(monkeypatch):
    with MockHub(WANTED | UNWANTED) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait between tries, which take no time. The clock stands at 1,000,000,000."""
    waits = []
    monkeypatch.setattr(hub_http, "time", SimpleNamespace(sleep=waits.append, time=lambda: 1e9))
    return waits


def set_free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(hub, models):
    hub.served[SECOND] = WANTED[SECOND][:700]
    with pytest.raises(LoadError, match="run the same command to resume"):
        find_model("Org/Name", models)
    hub.served.clear()
    hub.fetches.clear()


def test_one_weight_format_arrives_with_a_progress_bar_and_is_then_used_offline(hub, tmp_path, capsys):
    folder = find_model("Org/Name", tmp_path / "models")
    assert folder == tmp_path / "models/Org_Name" and contents(folder) == WANTED
    assert f"{SECOND}: 100%" in capsys.readouterr().err
    requests = hub.requests
    assert find_model("Org/Name", tmp_path / "models") == folder
    assert hub.requests == requests


def test_an_interrupted_download_is_not_a_model_and_resumes_where_it_stopped(hub, tmp_path):
    interrupt(hub, tmp_path)
    assert list_models(tmp_path) == [] and not (tmp_path / "Org_Name").exists()
    assert contents(find_model("Org/Name", tmp_path)) == WANTED
    assert hub.fetches == [(INDEX, 0), (SECOND, 700)]


def test_a_killed_download_resumes_in_the_middle_of_its_file(hub, tmp_path):
    hub.files[SECOND] = bytes(range(251)) * 4000
    hub.cuts[SECOND] = [600_000]
    hub.may_hang_up.clear()

    def arrived():
        return max((part.stat().st_size for part in tmp_path.glob(".*.partial/*")), default=0)

    command = [sys.executable, CHECKOUT / "server.py", "download", "Org/Name", "--model-dir", tmp_path]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: arrived() > 400_000)
        finally:
            process.kill()
            hub.may_hang_up.set()
    kept = arrived()
    hub.fetches.clear()
    assert contents(find_model("Org/Name", tmp_path)) == WANTED | {SECOND: hub.files[SECOND]}
    assert hub.fetches == [(INDEX, 0), (SECOND, kept)]


def test_the_first_releases_partial_download_is_resumed(hub, tmp_path):
    blob_id = hashlib.sha1(b"blob 2000\0" + WANTED[SECOND]).hexdigest()
    name = hashlib.sha256(f"{SECOND} {blob_id}".encode()).hexdigest()[:32]
    (staging := tmp_path / ".Org_Name.partial").mkdir()
    (staging / f"{name}.part").write_bytes(WANTED[SECOND][:700])
    (staging / f"{'0' * 32}.part").write_bytes(b"of another commit")
    assert contents(find_model("Org/Name", tmp_path)) == WANTED
    assert hub.fetches[-1] == (SECOND, 700)


def test_a_connection_may_break_any_number_of_times_while_bytes_arrive(hub, tmp_path, waits):
    hub.cuts[SECOND] = [100] * 10 + [0, 0]
    assert contents(find_model("Org/Name", tmp_path)) == WANTED
    assert [start for name, start in hub.fetches if name == SECOND] == [*range(0, 1001, 100), 1000, 1000]
    assert waits == [1, 2]


def test_the_connection_may_break_on_the_index_too(hub, tmp_path, waits):
    hub.cuts[INDEX] = [5]
    assert contents(find_model("Org/Name", tmp_path)) == WANTED
    assert waits == [1]


def test_a_connection_that_brings_nothing_is_given_up(hub, tmp_path, waits):
    hub.cuts[SECOND] = [0] * 7
    with pytest.raises(LoadError, match="run the same command to resume"):
        find_model("Org/Name", tmp_path)
    assert waits == [1, 2, 4, 8, 16, 32]


def test_a_server_that_ignores_ranges_sends_the_file_again(hub, tmp_path):
    interrupt(hub, tmp_path)
    hub.ignores_ranges = True
    assert contents(find_model("Org/Name", tmp_path)) == WANTED


def test_a_networks_sign_in_page_does_not_replace_what_had_arrived(hub, tmp_path):
    interrupt(hub, tmp_path)
    hub.refusals[SECOND] = [(200, {})]
    with pytest.raises(LoadError, match=f"something other than {SECOND}"):
        find_model("Org/Name", tmp_path)
    assert contents(find_model("Org/Name", tmp_path)) == WANTED and hub.fetches[-1] == (SECOND, 700)


def test_a_file_is_put_together_from_ranges_and_a_listing_from_pages(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("halfbyte.loaders.sources.hub.transfer.RANGE_BYTES", 900)
    hub.page_size = 2
    assert contents(find_model("Org/Name", tmp_path)) == WANTED
    assert hub.ranges[-3:] == ["bytes=0-899", "bytes=900-1799", "bytes=1800-1999"]


def test_a_file_over_50_gb_is_asked_for_in_ranges_that_the_hub_will_send(hub, tmp_path, monkeypatch):
    """Only its first bytes exist. A hole in the partial copy stands for the middle."""
    set_free_bytes(monkeypatch, 10**11)
    hub.sizes[SECOND] = 60 * 10**9
    with pytest.raises(LoadError, match="ends after 2000 of its 60000000000 bytes"):
        find_model("Org/Name", tmp_path)
    [part] = [part for part in tmp_path.glob(".*.partial/*") if part.read_bytes() == WANTED[SECOND]]
    os.truncate(part, 60 * 10**9 - 10)
    with pytest.raises(LoadError, match="resume"):
        find_model("Org/Name", tmp_path)
    part.unlink()
    assert hub.ranges[-1] == "bytes=59999999990-59999999999"


@pytest.mark.parametrize("path", ["/api/models/Org/Name", "/tree/", INDEX, SECOND])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_waited_for_as_long_as_it_asks(hub, tmp_path, waits, path, status):
    asked = [
        {},
        {"Retry-After": "soon"},
        {"Retry-After": "40"},
        {"Retry-After": formatdate(1e9 + 70, usegmt=True)},
        {"RateLimit": '"resolvers";r=0;t=290'},
        {"RateLimit": '"resolvers";r=5;t=290'},
    ]
    hub.refusals[path] = [(status, headers) for headers in asked]
    assert contents(find_model("Org/Name", tmp_path)) == WANTED
    assert waits == [1, 2, 40, 70, 290, 32]


@pytest.mark.parametrize("path", ["/api/models/Org/Name", "/tree/", INDEX, SECOND])
@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (503, {}, [1, 2, 4, 8, 16, 32]),
        (429, {"Retry-After": "250"}, [250, 250]),
        (429, {"Retry-After": "86400"}, []),
        (403, {}, []),
    ],
)
def test_the_wait_has_a_limit(hub, tmp_path, waits, path, status, headers, expected):
    hub.refusals[path] = [(status, headers)] * 7
    with pytest.raises(LoadError, match=rf"could not download Org/Name \(.*{status}"):
        find_model("Org/Name", tmp_path)
    assert waits == expected


def test_only_what_is_still_missing_needs_room(hub, tmp_path, monkeypatch):
    interrupt(hub, tmp_path)
    set_free_bytes(monkeypatch, 1299)
    with pytest.raises(LoadError, match="make room"):
        find_model("Org/Name", tmp_path)
    assert hub.fetches == [(INDEX, 0)]
    set_free_bytes(monkeypatch, 1300)
    assert contents(find_model("Org/Name", tmp_path)) == WANTED


def test_two_downloads_at_once_fetch_each_file_once(hub, tmp_path):
    hub.cuts[SECOND] = [700]
    hub.may_hang_up.clear()
    with ThreadPoolExecutor(2) as pool:
        folders = [pool.submit(find_model, "Org/Name", tmp_path)]
        wait_until(lambda: (SECOND, 0) in hub.fetches)
        hub.fetches.clear()
        folders.append(pool.submit(find_model, "Org/Name", tmp_path))
        wait_until(lambda: hub.fetches)
        hub.may_hang_up.set()
    assert [contents(folder.result()) for folder in folders] == [WANTED] * 2
    assert hub.fetches == [(INDEX, 0), (SECOND, 700)]


def test_a_file_that_changed_meanwhile_starts_again(hub, tmp_path):
    interrupt(hub, tmp_path)
    hub.files[SECOND] = b"b" * 2000
    assert contents(find_model("Org/Name", tmp_path)) == WANTED | {SECOND: b"b" * 2000}


@pytest.mark.parametrize("name", ["config.json", FIRST])
def test_a_damaged_file_is_caught_and_fetched_again(hub, tmp_path, name):
    hub.served[name] = b"?" * len(WANTED[name])
    with pytest.raises(LoadError, match=f"{name} arrived damaged"):
        find_model("Org/Name", tmp_path)
    hub.served.clear()
    assert contents(find_model("Org/Name", tmp_path)) == WANTED


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({}, "x-4bit-128g.safetensors"),
        ({"bits": 3}, "x-3bit.pt"),
        ({"group_size": 32}, "x-4bit-32g.pt"),
        ({"bits": 8}, FIRST),
        ({"bits": 0}, FIRST),
    ],
)
def test_flags_choose_among_a_repositorys_files(hub, tmp_path, flags, name):
    hub.files |= dict.fromkeys(
        ["x-4bit-128g.pt", "x-4bit-128g.safetensors", "x-4bit-32g.pt", "x-3bit.pt"], b"q"
    )
    names = contents(find_model("Org/Name", tmp_path, WeightChoice(**flags)))
    assert name in names and sum("bit" in other for other in names) <= 1


@pytest.mark.parametrize(
    ("listed", "present", "wanted"),
    [
        (["part1.safetensors", "part2.safetensors"], ["part1.safetensors", "part2.safetensors"], None),
        ([FIRST, SECOND], [FIRST, SECOND, "model-00001-of-00003.safetensors"], {INDEX, FIRST, SECOND}),
        ([FIRST, SECOND], ["vicuna.safetensors"], {"vicuna.safetensors"}),
    ],
)
def test_an_index_says_which_shards_to_fetch_unless_all_are_gone(hub, tmp_path, listed, present, wanted):
    hub.files = {"config.json": b"{}", INDEX: index_of(*listed), **dict.fromkeys(present, b"q")}
    assert set(contents(find_model("Org/Name", tmp_path))) == {"config.json", *(wanted or hub.files)}


def test_a_repository_that_lacks_a_shard_is_not_downloaded(hub, tmp_path):
    del hub.files[SECOND]
    with pytest.raises(LoadError, match=f"lacks {SECOND}"):
        find_model("Org/Name", tmp_path)


def test_a_repository_that_is_absent_or_has_no_weights(hub, tmp_path):
    with pytest.raises(LoadError, match="check the spelling"):
        find_model("Org/Typo", tmp_path)
    hub.files = {"config.json": b"{}", "model.onnx": b"x"}
    with pytest.raises(LoadError, match="GPTQ or unquantized"):
        find_model("Org/Name", tmp_path)
    assert not list(tmp_path.iterdir())


def download(models, *words):
    return main(["download", *words, "--model-dir", str(models)])


@pytest.mark.parametrize(
    "words",
    [
        ["Org/Name", "--branch", "gptq/4bit"],
        ["Org/Name:gptq/4bit"],
        ["https://huggingface.co/Org/Name/tree/gptq%2F4bit"],
    ],
)
def test_a_branch_gets_a_visible_folder_of_its_own(hub, tmp_path, words):
    hub.branches["gptq/4bit"] = files = {"config.json": b"{}", "model.safetensors": b"q"}
    assert download(tmp_path, *words) == 0
    assert list_models(tmp_path) == ["Org_Name_gptq_4bit"]
    assert contents(find_model("Org/Name:gptq/4bit", tmp_path)) == files


def test_a_private_repository_needs_the_token_and_a_branch_must_exist(hub, tmp_path, monkeypatch, capsys):
    hub.token = "made-up"
    assert download(tmp_path, "Org/Name") == 1 and "HF_TOKEN" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert download(tmp_path, "Org/Name", "--branch", "typo") == 1
    assert "no branch or commit typo" in capsys.readouterr().err
    assert download(tmp_path, "Org/Name") == 0 and contents(tmp_path / "Org_Name") == WANTED


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://huggingface.co/Org/Name?library=transformers#usage", HubModel("Org/Name")),
        ("https://huggingface.co/Org/Name/?text=a/b", HubModel("Org/Name")),
        ("Org/Name?local-app=vllm", HubModel("Org/Name")),
        ("Org/Name?show_file_info=x.gguf", HubModel("Org/Name", None, "x.gguf")),
        ("Org/Name/x #1?.gguf", HubModel("Org/Name", None, "x #1?.gguf")),
        ("hf.co/Org/Name/tree/4bit?not-for-all-audiences=true", HubModel("Org/Name", "4bit")),
        ("hf.co/Org/Name/resolve/a%2Fb/model.safetensors?download=true", HubModel("Org/Name", "a/b")),
        ("hf.co/Org/Name/blob/main/config.json#L3", HubModel("Org/Name", "main")),
        ("hf.co/Org/Name/discussions/3", HubModel("Org/Name")),
        ("hf.co/datasets/Org/Name?row=1", None),
        ("{mirror}/Org/Name?library=gguf", HubModel("Org/Name")),
    ],
)
def test_any_address_within_a_repository_names_it(monkeypatch, address, expected):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.invalid/hub/")
    assert HubModel.parse(address.format(mirror="https://mirror.invalid/hub")) == expected


@pytest.mark.parametrize("path", ["/api/models/Org/Name", SECOND])
@pytest.mark.parametrize(
    ("status", "headers"), [(401, {}), (403, {}), (403, {"X-Error-Code": "GatedRepo"})], ids=str
)
def test_a_refusal_speaks_of_gated_models_and_tokens(hub, tmp_path, path, status, headers):
    hub.refusals[path] = [(status, headers)]
    with pytest.raises(LoadError, match=r"(?=.*gated)(?=.*set HF_TOKEN)"):
        find_model("Org/Name", tmp_path)


def test_progress_as_json_starts_from_what_had_arrived(hub, tmp_path, monkeypatch, capsys):
    interrupt(hub, tmp_path)
    monkeypatch.setenv("HALFBYTE_PROGRESS", "json")
    assert download(tmp_path, "Org/Name") == 0
    first, *_, last = map(json.loads, capsys.readouterr().out.splitlines())
    total = sum(map(len, WANTED.values()))
    assert first["done"] == total - 1300 and last == {"task": "Downloading", "done": total, "total": total}


def test_only_force_replaces_a_download_and_only_with_a_whole_one(hub, tmp_path):
    folder = find_model("Org/Name", tmp_path)
    hub.files[FIRST] = b"new"
    assert download(tmp_path, "Org/Name") == 0 and contents(folder) == WANTED
    hub.served[FIRST] = b"bad"
    assert download(tmp_path, "Org/Name", "--force") == 1 and contents(folder) == WANTED
    hub.served.clear()
    assert download(tmp_path, "Org/Name", "--force") == 0 and contents(folder) == WANTED | {FIRST: b"new"}


def test_a_damaged_copy_is_not_just_said_to_be_there(hub, tmp_path, caplog):
    (find_model("Org/Name", tmp_path) / FIRST).unlink()
    assert download(tmp_path, "Org/Name") == 0
    assert f"{FIRST} is missing" in caplog.text


def test_a_tokenizer_comes_without_its_models_weights(hub, tmp_path):
    assert set(contents(find_tokenizer("Org/Name", tmp_path))) == {"config.json", "tokenizer.json"}
    assert list_models(tmp_path) == []


def test_a_folder_that_is_no_model_is_a_usage_error_and_is_left_alone(hub, tmp_path, capsys):
    (tmp_path / "Org_Name").mkdir()
    (tmp_path / "Org_Name/notes.txt").write_text("mine")
    assert download(tmp_path, "Org/Name") == 2 and "exists and is not a model" in capsys.readouterr().err
    assert contents(tmp_path / "Org_Name") == {"notes.txt": b"mine"}
