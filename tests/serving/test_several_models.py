"""What a request's `model` means when several can be loaded, and who may load it. The workers are fakes."""

import contextlib
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from halfbyte.modules.api.app import create_app
from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.api.guard import IS_ADMIN, Guard
from halfbyte.modules.api.metrics import Metrics
from halfbyte.modules.api.service import Service
from halfbyte.modules.cli.flags.settings import server_settings
from halfbyte.modules.cli.main import parse
from halfbyte.modules.cli.serve import choose_model
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.process.needs import PROCESS_BYTES, needs_of
from halfbyte.modules.library import remembered_options
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager
from halfbyte.modules.ui.tabs.model_tables import model_row
from tests.chat.conftest import until
from tests.engine.fake_machine import FakeMachine
from tests.loaders.stores import cache_snapshot

pytestmark = pytest.mark.anyio

ADMIN, USER = (SimpleNamespace(scope={IS_ADMIN: is_admin}) for is_admin in (True, False))
MODULES = json.dumps([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]).encode()
CONFIGS = {
    "chat": {"model_type": "llama"},
    "embedder": {"model_type": "bert"},
    "reranker": {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 1},
}


def write_model(folder, weight_bytes=8, **config):
    """Its kind is its name, without any number."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[folder.name.rstrip("23")] | config))
    (folder / "model.safetensors").write_bytes(bytes(weight_bytes))


class Server:
    def __init__(self, home, patch, line, names):
        for name in names.split():
            write_model(home / "models" / name)
        patch.setattr("halfbyte.modules.serving.models.find_damage", lambda *_, **__: None)
        settings = server_settings(parse([*line.split(), f"--model-dir={home / 'models'}"]))
        self.machine, self.flags = FakeMachine(patch), settings.loading
        self.engine = EngineClient(settings.idle_seconds, settings.max_models)
        self.models = ModelManager(self.engine, settings.loading, home)
        self.service = Service(self.models, home)
        app = Guard(create_app(self.service, Metrics(self.engine)), settings.access)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    async def meant(self, name, task="generate", caller=ADMIN):
        async with self.service.engine_for(caller, name, task) as (engine, info):
            assert await engine.tokenize("") == info.name
            return info.name


@pytest.fixture
async def serve(user_home, tmp_path, monkeypatch):
    async def serve(line="", names="chat chat2 embedder reranker"):
        server = Server(tmp_path, monkeypatch, line, names)
        stack.push_async_callback(server.engine.close)
        if chosen := choose_model(server.flags):
            await server.models.load(server.models.startup_options(chosen.model))
        return server

    async with contextlib.AsyncExitStack() as stack:
        yield serve


async def test_with_no_flags_each_task_finds_its_only_model_and_all_three_stay(serve):
    server = await serve(names="chat embedder reranker")
    asked = {"generate": "gpt-4o", "embed": "text-embedding-3-small", "rerank": None}
    for _ in range(2):
        assert [await server.meant(name, task) for task, name in asked.items()] == list(CONFIGS)
    assert [options.model for options in server.machine.started] == list(CONFIGS)
    assert [(each.name, each.expires_in) for each in server.service.loaded()] == [(n, None) for n in CONFIGS]
    metrics = (await server.http.get("/metrics")).text
    assert 'halfbyte_model_memory_bytes{model="reranker",task="rerank"}' in metrics


async def test_an_unknown_name_never_picks_among_several_embedders(serve):
    server = await serve("-m chat --max-models 3", "chat embedder embedder2")
    with pytest.raises(HttpError, match="no embedder 'ada'; set model to one of embedder, embedder2"):
        await server.meant("ada", "embed")
    await server.meant("embedder", "embed")
    with pytest.raises(HttpError, match="no embedder 'ada'"):  # another client's choice is not this one's
        await server.meant("ada", "embed")
    await server.service.load(ADMIN, "embedder2", {})
    assert [await server.meant(name, "embed") for name in ("embedder", "ada")] == ["embedder", "embedder2"]
    with pytest.raises(HttpError, match=r"names no reranker; add one, as with `halfbyte download cross"):
        await server.meant(None, "rerank")


@pytest.mark.parametrize(("name", "task"), [("chat", "embed"), ("chat2", "rerank"), ("embedder", "generate")])
async def test_a_model_for_another_task_is_refused_before_anything_loads(serve, name, task):
    server = await serve("-m chat")
    with pytest.raises(RequestError, match=f"{name} is an? .*, and no .*; set model to one of"):
        await server.meant(name, task)
    assert len(server.machine.started) == 1


async def test_latest_is_the_name_itself(serve, tmp_path):
    write_model(outside := tmp_path / "chat3")
    server = await serve(f"-m {outside} --max-models 4")
    for name, task in (("chat2", "generate"), ("embedder", "embed")):
        assert await server.meant(f"{name}:latest", task) == name
    await server.service.load(ADMIN, "chat:latest", {})
    assert server.engine.info.name == "chat"
    assert await server.meant(f"{outside}:latest") == str(outside)


async def test_without_the_admin_key_a_client_uses_what_is_loaded_and_changes_nothing(serve):
    server = await serve("-m chat --max-models 3")
    for name, task in (("chat2", "generate"), ("embedder", "embed"), ("ada", "embed")):
        with pytest.raises(HttpError, match="takes the admin key"):
            await server.meant(name, task, USER)
    await server.meant("chat2"), await server.meant("embedder", "embed")
    assert not await server.service.keep(USER, "embedder", 0)
    assert [each.expires_in for each in server.service.loaded()] == [None] * 3
    assert await server.service.keep(ADMIN, "embedder", 0)
    await until(lambda: server.machine.names == ["chat", "chat2"])
    assert [await server.meant(name, caller=USER) for name in ("chat2", "gpt-4o")] == ["chat2", "chat"]
    assert await server.meant("ada", "embed", USER) == "embedder"


async def test_a_stores_embedder_is_never_taken_for_another(serve, user_home):
    files = {"config.json": b'{"model_type": "bert"}', "modules.json": MODULES}
    files |= dict.fromkeys(("model.safetensors", "tokenizer.json"), b"{}")
    cache_snapshot(user_home / ".cache/huggingface/hub", "Org/Cached", "a", files)
    server = await serve("-m chat")
    assert await server.meant("ada", "embed") == "embedder"
    with pytest.raises(HttpError, match="Loading Org/Cached takes the admin key"):
        await server.meant("Org/Cached", "embed", USER)


async def test_keeping_sets_one_models_time_until_it_leaves(serve):
    server = await serve("-m chat --idle-timeout 10")
    service = server.service
    async with service.engine_for(ADMIN, "embedder", "embed"):
        await service.keep(ADMIN, "embedder", 0), await service.keep(ADMIN, "chat", None)
        assert [each.expires_in for each in service.loaded()] == [None, 0]
    await until(lambda: server.machine.names == ["chat"])
    await service.keep(ADMIN, "embedder", 0), await server.meant("embedder", "embed")
    assert 500 < service.loaded()[1].expires_in <= 600


async def test_the_unload_route_frees_one_model_or_all(serve):
    server = await serve("-m chat")
    await server.meant("embedder", "embed"), await server.meant("reranker", "rerank")
    mistyped = await server.http.post("/v1/internal/model/unload?model_name=embeder")
    assert mistyped.status_code == 404 and "loaded are: chat, embedder, reranker" in mistyped.text
    for query, names in (("chat2", "chat embedder reranker"), ("chat", "embedder reranker"), ("", "")):
        await server.http.post("/v1/internal/model/unload", params={"model_name": query} if query else None)
        assert server.machine.names == names.split()
        assert (await server.http.get("/health")).status_code == (200 if names else 503)


async def test_the_first_listed_model_is_one_that_chats(serve):
    server = await serve("-m embedder", "chat chat2 embedder")
    for expected in ("chat chat2 embedder", "chat2 chat embedder"):
        assert [
            each["id"] for each in (await server.http.get("/v1/models")).json()["data"]
        ] == expected.split()
        await server.meant("chat2")


async def test_the_models_tab_tells_each_loaded_models_state(serve):
    server = await serve("-m chat --max-models 3")
    await server.meant("chat2"), await server.meant("embedder", "embed")
    await server.service.keep(ADMIN, "embedder", 0)
    await until(lambda: server.machine.names == ["chat", "chat2"])
    residency, actions = server.engine.pool.residency, {}
    for name, model in server.models.listing().items():
        row = model_row(model, None, None, residency.named(name), name == "chat", 1, may_delete=True)
        actions[name] = re.findall(r'data-action="(\w+)"', row)
        assert ("Idle" in row, "used in the chat" in row) == (name == "embedder", name == "chat")
    expected = {"chat": "unload", "chat2": "use unload", "embedder": "unload", "reranker": "delete load"}
    assert actions == {name: words.split() for name, words in expected.items()}


async def test_a_server_of_an_embedder_alone_is_healthy_and_says_why_it_cannot_chat(serve):
    server = await serve("--gptq-bits 4", "embedder")
    assert server.machine.started[0].bits is None and (await server.http.get("/health")).status_code == 200
    response = await server.http.post("/v1/completions", json={"prompt": "Hi"})
    assert response.status_code == 503 and "No chat model is loaded" in response.text


@pytest.mark.parametrize("named", ["-m chat", ""])
async def test_an_embedder_takes_none_of_the_chat_models_flags(serve, tmp_path, monkeypatch, named):
    flags = "--gptq-bits 4 --groupsize 32 --gptq-model-type llama --tokenizer chat --draft-model chat"
    server = await serve(
        f"{named} {flags} --ctx-size 9000 --exact-head --tensor-parallel 2 --threads 3 --cpu"
    )
    (tmp_path / "models/config-user.yaml").write_text(".*:\n  wbits: 4\n  n_ctx: 4096\n")
    expected = LoadOptions(model="embedder", model_dir=tmp_path / "models", threads=3, cpu_only=True)
    assert await server.models.options("embedder") == expected

    remembered_options.remember("embedder", {"context_size": 128}, tmp_path)
    reads, read = [], remembered_options.remembered
    monkeypatch.setattr(remembered_options, "remembered", lambda *given: reads.append(given) or read(*given))
    assert await server.models.options("embedder") == replace(expected, context_size=128) and len(reads) == 1


@pytest.mark.parametrize(
    ("config", "bits", "held_bytes"),
    [
        ({}, None, 3200),
        ({"dtype": "float32"}, None, 1600),
        ({}, 4, 1000),
        ({"quantization_config": {}}, 4, 3200),
    ],
)
def test_a_models_memory_is_told_from_the_one_copy_that_would_load(
    user_home, tmp_path, config, bits, held_bytes
):
    write_model(tmp_path / "chat", 3200, **config)
    (tmp_path / "chat/pytorch_model.bin").write_bytes(bytes(9000))
    needs = needs_of(LoadOptions(model="chat", model_dir=tmp_path, bits=bits))
    assert needs.memory_bytes - PROCESS_BYTES == pytest.approx(2 * 1.1 * held_bytes)  # half is for a context
