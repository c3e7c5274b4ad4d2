"""GGUFs and other programs' models, as the API lists them and resolves their loads. Nothing is loaded."""

from types import SimpleNamespace

import httpx
import pytest

from halfbyte.loaders.sources.locate import as_listed, locate_model
from halfbyte.modules.api.app import create_app
from halfbyte.modules.api.guard import Guard
from halfbyte.modules.api.metrics import Metrics
from halfbyte.modules.api.service import Service
from halfbyte.modules.cli.flags.settings import server_settings
from halfbyte.modules.cli.main import parse
from halfbyte.modules.cli.serve import choose_model
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.library.remembered_options import remember
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager
from tests.chat.conftest import until
from tests.engine.fake_machine import FakeMachine
from tests.gguf_writer import tiny_llama
from tests.loaders.stores import STUB, model_folder, ollama_pull, put
from tests.serving.test_load_options import RecordingEngine

pytestmark = pytest.mark.anyio

LOAD = "/v1/internal/model/load"


@pytest.fixture
def serve(user_home, tmp_path):
    put(
        tmp_path, "one/repo/x-Q4_K_M.gguf", "one/repo/x-Q8_0.gguf", "two/org/name/y-Q6_K.gguf", "outside.gguf"
    )
    put(tmp_path, "one/all/a-Q4_0.gguf", "one/all/b-Q4_0.gguf", "one/.hidden/z.gguf")
    ollama_pull(user_home / ".ollama/models", "llama3.2/latest", model=STUB)
    ollama_pull(user_home / ".ollama/models", "tuned/latest", model=STUB, adapter=b"a")

    def serve(line=""):
        folders = [f"--model-dir={tmp_path / name}" for name in ("one", "two")]
        settings = server_settings(parse([*line.split(), *folders]))
        models = ModelManager(engine := RecordingEngine(), settings.loading, tmp_path)
        app = Guard(create_app(Service(models, tmp_path), Metrics(engine)), settings.access)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        return SimpleNamespace(models=models, engine=engine, http=http)

    return serve


async def test_every_listed_id_can_be_fetched_and_loaded(serve):
    server = serve()
    ids = [model["id"] for model in (await server.http.get("/v1/models")).json()["data"]]
    assert ids == ["all/a-Q4_0", "all/b-Q4_0", "repo:Q4_K_M", "repo:Q8_0", "org/name:Q6_K", "llama3.2:latest"]
    assert (await server.http.get("/v1/internal/model/list")).json() == {"model_names": ids}
    for name in ids:
        assert (await server.http.get(f"/v1/models/{name}")).json()["id"] == name
    others = {"repo": "repo:Q4_K_M", "llama3.2": "llama3.2:latest", "x-Q8_0.gguf": "repo:Q8_0"}
    for name in (*ids, *others):
        await server.http.post(LOAD, json={"model_name": name})
        await server.http.post("/v1/completions", json={"model": name, "prompt": "Hi"})
        assert [server.engine.loads.pop().model for _ in range(2)] == [others.get(name, name)] * 2


async def test_a_client_reaches_no_path_and_hears_why_a_model_cannot_load(serve, tmp_path):
    server, outside = serve(), tmp_path / "outside.gguf"
    paths = [
        str(outside),
        "../outside.gguf",
        "repo/../../outside",
        "repo:../../outside.gguf",
        ".hidden/z.gguf",
    ]
    for name in (*paths, "Org/Name:Q8_0", "Org/Name/x.gguf", "repo:Q2_K"):
        assert (await server.http.post(LOAD, json={"model_name": name})).status_code == 404, name
    for name, reason in (("tuned", "LoRA"), ("all", "all/a-Q4_0, all/b-Q4_0")):
        for route in (LOAD, "/v1/completions"):
            response = await server.http.post(route, json={"model_name": name, "model": name, "prompt": "Hi"})
            assert response.status_code == 400 and reason in response.text
    assert server.engine.loads == []


async def test_a_stores_name_means_the_loaded_model_to_a_client_that_may_not_load(serve):
    server = serve("--api-key user --admin-key admin")

    async def status(name):
        body, key = {"model": name, "prompt": "Hi"}, {"Authorization": "Bearer user"}
        return (await server.http.post("/v1/completions", json=body, headers=key)).status_code

    assert await status("llama3.2") == await status("tuned") == await status("gpt-4o") != await status("repo")
    assert server.engine.loads == [None] * 3


async def test_a_name_without_a_tag_keeps_the_quantization_that_is_loaded(serve):
    server = serve()
    server.engine.serves = lambda name: name == "repo:Q8_0"
    names = ("repo", "repo:q4_k_m", "org/name")
    assert [await server.models.local_name(name) for name in names] == [
        "repo:Q8_0",
        "repo:Q4_K_M",
        "org/name:Q6_K",
    ]


async def test_a_gguf_takes_remembered_options_but_none_that_were_meant_for_other_files(serve, tmp_path):
    (tmp_path / "two/config-user.yaml").write_text(".*:\n  wbits: 4\n  model_type: opt\n  n_ctx: 77\n")
    remember("repo:Q8_0", {"context_size": 99}, tmp_path)
    models = serve("--gptq-bits 3 --groupsize 128 --gptq-model-type opt --threads 2").models
    for name, context_size in (("repo:Q8_0", 99), ("llama3.2:latest", 77)):
        options = await models.options(name)
        assert (options.bits, options.group_size, options.family) == (None, None, None)
        assert (options.context_size, options.threads) == (context_size, 2)
    started = serve().models.startup_options("repo:q8_0")
    assert (started.bits, started.context_size) == (None, 99)


def test_only_the_model_folders_decide_what_is_served_unasked(user_home, tmp_path):
    def served():
        chosen = choose_model(LoadOptions(model="", model_dir=tmp_path))
        return chosen and chosen.model

    ollama_pull(user_home / ".ollama/models", "llama3.2/latest", model=STUB)
    assert served() is None
    put(tmp_path, "repo/x-Q8_0.gguf", "repo/x-Q4_K_M.gguf")
    assert served() == "repo:Q4_K_M"
    model_folder(tmp_path / "repo")
    assert served() == "repo"
    put(tmp_path, "other.gguf")
    assert served() is None


@pytest.mark.parametrize("typed", ["Org/Name", "org_name", "{}/elsewhere"])
async def test_a_model_comes_back_in_the_quantization_that_it_had(tmp_path, monkeypatch, typed):
    folder, started = tmp_path / ("elsewhere" if "{}" in typed else "models/Org_Name"), []

    def name_of(options):
        found = as_listed(locate_model(options.model, options.model_dirs), options.model_dirs)
        started.append((found.name, found.path.name))
        return found.name

    machine = FakeMachine(monkeypatch)
    machine.name_of = name_of
    put(folder, "x-Q8_0.gguf", data=tiny_llama(width=32).write(tmp_path / "tiny.gguf").read_bytes())
    flags = LoadOptions(model=typed.format(tmp_path), model_dir=tmp_path / "models")
    models = ModelManager(engine := EngineClient(), flags, tmp_path)
    info = await models.load(models.startup_options(flags.model))
    put(folder, "x-Q4_K_M.gguf")
    machine.processes[0].exit(-9)
    await until(lambda: len(started) == 2)
    await models.load(await models.options(info.name))
    assert started == [(info.name, "x-Q8_0.gguf")] * 3
    assert await models.local_name(flags.model) in (None, info.name)
    await engine.close()
