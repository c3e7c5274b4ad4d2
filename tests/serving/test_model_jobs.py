"""The page's jobs on models that are damaged, in use, or here already."""

import asyncio
import shutil
import threading
from dataclasses import replace

import pytest

from halfbyte.modules.cli.main import main, parse
from halfbyte.modules.engine.cache.disk.folder import ModelFolder, held_bytes
from halfbyte.modules.engine.errors import LoadFailed
from halfbyte.modules.engine.process.needs import needs_of
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving import catalog, model_jobs
from halfbyte.modules.serving.model_jobs import ModelJobs
from halfbyte.modules.serving.models import ModelManager
from halfbyte.modules.ui.visitor import Forbidden, Visitor
from tests.chat.conftest import until
from tests.convert.commands import snapshot
from tests.loaders.gptq_files import write_gptq
from tests.loaders.mock_hub import MockHub
from tests.serving.test_load_options import RecordingEngine
from tests.tiny_models import edit_json

pytestmark = pytest.mark.anyio


@pytest.fixture
def models(tmp_path, monkeypatch, capsys):
    """A manager whose commands run in this process, which has imported torch already."""

    async def run_command(words, job=None, *, check=True):
        capsys.readouterr()
        status, printed = main(list(map(str, words))), capsys.readouterr()
        if status and check:
            raise ActionError(printed.err)
        return printed.out

    for module in (catalog, model_jobs):
        monkeypatch.setattr(module, "run_command", run_command)
    return ModelManager(RecordingEngine(), LoadOptions(model="", model_dir=tmp_path / "models"), tmp_path)


@pytest.fixture
def hub(scripted_model, monkeypatch):
    with MockHub(snapshot(scripted_model)) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.001], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub
        hub.shutdown()


@pytest.fixture
async def loaded(models, scripted_model, monkeypatch):
    shutil.copytree(scripted_model, models.folder / "loaded")
    options = await models.options("loaded")
    monkeypatch.setattr(RecordingEngine, "info", await models.load(options))
    models.engine.pool.residency.add(options, needs_of(options), [], is_chosen=True)
    models.engine.loads.clear()


async def outcome(job):
    await until(lambda: job.state != "running")
    return f"{job.state}: {job.note}"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
        lambda folder: (folder / "tokenizer.json").unlink(),
        lambda folder: (folder / "config.json").unlink(),
        lambda folder: edit_json(folder / "config.json", num_hidden_layers=2),
    ],
    ids=["weights", "tokenizer", "config", "tensors"],
)
async def test_a_damaged_download_is_not_called_downloaded_and_can_be_replaced(models, hub, spoil):
    work, folder = ModelJobs(models), models.folder / "Org_Name"
    assert await outcome(work.download("Org/Name")) == "done: Downloaded Org_Name"
    spoil(folder)
    before, job = snapshot(folder), work.download("Org/Name")
    assert (await outcome(job)).startswith("failed: Org_Name is here already, but cannot load")
    assert snapshot(folder) == before
    assert await outcome(work.download(job.replacement, True, True)) == "done: Downloaded Org_Name"
    assert snapshot(folder) == hub.files
    assert (await outcome(work.download("Org/Name"))).startswith("done: Org_Name is here already")


async def test_a_replacement_takes_no_other_model_with_it(models, hub):
    work, folder = ModelJobs(models), models.folder / "Org_Name"
    await outcome(work.download("Org/Name"))
    for name in ("model.safetensors", "mine-Q8_0.gguf"):
        (folder / name).write_bytes(b"GGUF")
    assert "Nor can it be replaced" in await outcome(work.download("Org/Name", True, True))
    assert (folder / "mine-Q8_0.gguf").exists()


@pytest.mark.parametrize(
    ("name", "choices", "reason"),
    [
        ("deeper", None, "has no weights for"),
        ("8", {"bits": 4}, "Precision 4 does not match 8"),
        ("8", {"family": "opt"}, "leave Family blank"),
        ("8", {"context_size": 32769}, "give 1 to 32768"),
        ("8", {"context_size": 32768, "bits": 8}, None),
        ("nameless", None, "set Family to one of"),
        ("nameless", {"family": "llama", "bits": 4, "group_size": 32}, None),
    ],
)
async def test_a_load_that_must_fail_is_refused_before_the_loaded_model_makes_way(
    models, loaded, scripted_model, name, choices, reason
):
    folder = shutil.copytree(scripted_model, models.folder / name)
    if name == "8":
        write_gptq(folder, folder / "model.safetensors", 8)
    elif name == "deeper":
        edit_json(folder / "config.json", num_hidden_layers=2)
    else:
        edit_json(folder / "config.json", drop=["model_type"])
    assert (reason or "done: Loaded") in await outcome(ModelJobs(models).load(name, choices))
    assert len(models.engine.loads) == (reason is None)


async def test_the_api_too_refuses_a_damaged_folder_first(models, loaded, scripted_model):
    (shutil.copytree(scripted_model, models.folder / "mute") / "tokenizer.json").write_text("{")
    options = await models.options("mute")
    with pytest.raises(LoadFailed, match=r"tokenizer\.json is truncated"):
        await models.load(options)
    await models.load(replace(options, tokenizer="loaded"))
    assert len(models.engine.loads) == 1


async def test_a_model_that_is_in_use_or_not_listed_is_not_deleted(models, loaded, scripted_model):
    work = ModelJobs(models)
    shutil.copytree(scripted_model, models.folder / "busy")
    before = snapshot(models.folder)
    converting = work.jobs.start("Convert busy", lambda job: asyncio.Event().wait(), model="busy")
    for name, reason in {
        "loaded": "unload",
        "busy": "Convert busy",
        "..": "no model",
        "": "no model",
    }.items():
        assert reason in await outcome(work.delete(name))
    assert snapshot(models.folder) == before
    work.jobs.cancel(converting.id)
    await outcome(converting)
    cache = models.user_data / "prompt_cache"
    assert ModelFolder(cache, 2**20, models.folder / "busy/config.json").add(bytes(16), 0, [b"page"])
    assert await outcome(work.delete("busy")) == "done: Deleted busy"
    assert not held_bytes(cache)


def test_a_guest_may_not_delete_though_no_admin_key_is_set():
    with pytest.raises(Forbidden, match="open to guests"):
        Visitor(None, None, admin=True, signed_in=False, guest=True).require_may_delete_models()


async def test_quantize_can_write_marlin(models, loaded, monkeypatch):
    commands = []

    async def record(words, job):
        commands.append(parse(list(map(str, words))))

    monkeypatch.setattr(model_jobs, "run_command", record)
    job = ModelJobs(models).quantize("loaded", 4, None, "", "marlin")
    assert await outcome(job) == "done: Wrote loaded-marlin-4bit"
    assert [command.format for command in commands] == ["marlin"]
