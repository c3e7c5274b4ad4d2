"""The one rule for a load's options, as the command line, the page and the API reach it."""

import asyncio
import contextlib
import shutil
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from halfbyte.modules.api.app import create_app
from halfbyte.modules.api.guard import Guard
from halfbyte.modules.api.metrics import Metrics
from halfbyte.modules.api.service import Service
from halfbyte.modules.api.textgen.load_arguments import LoadArguments
from halfbyte.modules.cli import serve, web
from halfbyte.modules.cli.flags.settings import server_settings
from halfbyte.modules.cli.main import parse
from halfbyte.modules.engine.errors import EngineUnavailable
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.library.errors import ActionError, BadFile
from halfbyte.modules.library.remembered_options import remember
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.model_jobs import ModelJobs
from halfbyte.modules.serving.models import ModelManager
from tests.chat.conftest import until
from tests.loaders.gptq_files import write_gptq
from tests.tiny_models import load

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


class RecordingEngine(EngineClient):
    """Keeps the options of each load that it is asked for, and loads nothing."""

    def __init__(self):
        super().__init__()
        self.loads = []

    async def load(self, options):
        self.loads.append(options)
        folder = options.model_dir / options.model
        return SimpleNamespace(name=folder.name, folder=folder, summary="", task="generate")

    async def generate_many(self, requests, stop, model):
        self.loads.append(model)
        raise EngineUnavailable("It only records")
        yield


class Server:
    """The server's objects for a command line. Each method loads by one way in, and gives the options."""

    def __init__(self, line, folder, user_data):
        words = [*line.split(), "--model-dir", str(folder), "--user-data-dir", str(user_data)]
        self.settings, self.engine = server_settings(parse(words)), RecordingEngine()

    async def start(self, monkeypatch):
        @contextlib.asynccontextmanager
        async def no_web(models, settings, listeners):
            self.models = models
            yield

        monkeypatch.setattr(web, "serve_web", no_web)
        serving = asyncio.create_task(serve._serve(self.engine, replace(self.settings, web_ui=False), []))
        await until(lambda: serving.done() or (self.engine.loads and hasattr(self, "models")))
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        return self.engine.loads.pop()

    async def page(self, name, choices=None):
        job = ModelJobs(self.models).load(name, choices)
        await until(lambda: job.state != "running")
        assert job.state == "done", job.note
        return self.engine.loads.pop()

    async def post(self, route, **body):
        app = create_app(Service(self.models, self.settings.ui.user_data), Metrics(self.engine))
        transport = httpx.ASGITransport(Guard(app, self.settings.access))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            await http.post(route, json=body)
        return self.engine.loads.pop()

    async def every_way(self, name):
        options = await self.page(name)
        assert await self.post("/v1/internal/model/load", model_name=name) == options
        assert await self.post("/api/v1/model", action="load", model_name=name) == options
        assert await self.post("/v1/completions", model=name, prompt="Hi") == options
        return options


@pytest.fixture(scope="module")
def folder(scripted_model, tmp_path_factory):
    """Models that are named for the copies of their weights that they hold."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("first", "float", "8", "4+3", "8+float"):
        model = shutil.copytree(scripted_model, folder / name)
        for bits in filter(str.isdigit, name.split("+")):
            write_gptq(model, model / f"model-{bits}bit.safetensors", int(bits), 64)
        if name in ("8", "4+3"):
            (model / "model.safetensors").unlink()
    return folder


@pytest.fixture
def started(folder, tmp_path, monkeypatch):
    async def started(line):
        server = Server(line, folder, tmp_path)
        server.first = await server.start(monkeypatch)
        return server

    return started


async def test_the_command_line_the_page_and_the_api_resolve_alike(started, folder, tmp_path):
    remember("float", {"bits": 8, "group_size": 32, "context_size": 99, "threads": 7}, tmp_path)
    flags = "--gptq-bits 4 --ctx-size 64 --exact-head"
    expected = LoadOptions(
        model="float", model_dir=folder, bits=4, group_size=32, context_size=64, threads=7, exact_head=True
    )
    named = await started(f"-m float {flags}")
    assert named.first == await named.every_way("float") == expected
    other = await started(f"-m first --gptq-model-type llama --tokenizer first {flags}")
    assert await other.every_way("float") == expected


async def test_a_loads_own_choices_beat_the_flags_and_the_rest_is_filled_in(started, folder, tmp_path):
    remember("float", {"context_size": 99, "threads": 7}, tmp_path)
    server = await started("-m first --gptq-bits 4 --ctx-size 64")
    expected = LoadOptions(model="float", model_dir=folder, bits=8, context_size=64, threads=7)
    assert await server.post("/v1/internal/model/load", model_name="float", args={"wbits": 8}) == expected
    assert await server.page("float", {"bits": 8}) == expected
    blank = dict.fromkeys(("bits", "group_size", "context_size", "threads", "family"), "")
    assert await server.page("float", blank) == LoadOptions(model="float", model_dir=folder)


async def test_cpu_moe_comes_from_a_flag_a_load_or_what_is_remembered(started, folder, tmp_path):
    plain = LoadOptions(model="float", model_dir=folder)
    expected, server = replace(plain, cpu_moe=True), await started("-m first")
    assert await (await started("-m first --cpu-moe")).every_way("float") == expected
    assert (
        await server.post("/v1/internal/model/load", model_name="float", args={"cpu-moe": True}) == expected
    )
    assert await server.every_way("float") == plain
    assert await server.page("float", {"cpu_moe": True}) == expected
    assert (await started("-m float")).first == await server.every_way("float") == expected
    assert await server.page("float", {"cpu_moe": False}) == plain == await server.every_way("float")


async def test_kv_bits_come_from_a_flag_a_load_or_what_is_remembered(started, folder):
    plain = LoadOptions(model="float", model_dir=folder)
    expected, server = replace(plain, kv_bits=8), await started("-m first")
    assert await (await started("-m first --kv-bits 8")).every_way("float") == expected
    assert await server.post("/v1/internal/model/load", model_name="float", args={"kv-bits": "8"}) == expected
    assert await server.page("float", {"kv_bits": 8}) == expected == await server.every_way("float")
    assert (await started("-m float --kv-bits 16")).first == replace(plain, kv_bits=16)
    assert await server.page("float", {"kv_bits": ""}) == plain == await server.every_way("float")


async def test_other_kv_bits_are_refused_however_they_come(started, tmp_path):
    server = await started("-m first")
    with pytest.raises(ActionError, match="kv bits is 4, but should be 8 or 16"):
        await server.page("float", {"kv_bits": 4})
    with pytest.raises(ValueError, match="kv_bits is 4, but should be 8 or 16"):
        LoadArguments(kv_bits=4)
    (tmp_path / "models.yaml").write_text("halfbyte: 1\nmodels: {float: {kv_bits: 4}}")
    with pytest.raises(BadFile, match=r"models\.yaml.*kv_bits is 4, but should be 8 or 16"):
        await server.models.options("float")


async def test_the_model_that_a_path_named_keeps_its_flags_under_its_own_name(started, folder):
    server = await started(f"-m {folder / 'first'} --tokenizer float --gptq-model-type llama")
    assert await server.every_way("first") == replace(server.first, model="first")
    assert (server.first.tokenizer, server.first.family) == ("float", "llama")


async def test_a_name_means_the_whole_folder_though_the_server_started_on_one_of_its_files(started, folder):
    server = await started(f"-m {folder / 'float/model.safetensors'}")
    options = await server.post("/v1/internal/model/load", model_name="float", args={"wbits": 8})
    assert options == LoadOptions(model="float", model_dir=folder, bits=8)


@pytest.mark.parametrize(
    ("flags", "name", "resolved", "loaded_bits"),
    [
        ("--gptq-bits 4", "8", (None, None), 8),
        ("--gptq-bits 8 --groupsize 32", "8", (None, None), 8),
        ("--groupsize 32", "float", (None, None), 16),
        ("--gptq-bits 3", "4+3", (3, None), 3),
        ("--gptq-bits 4", "8+float", (4, None), 4),
    ],
)
async def test_bits_and_group_size_go_to_each_model_that_can_follow_them(
    started, folder, caplog, flags, name, resolved, loaded_bits
):
    caplog.set_level("INFO", "halfbyte")
    options = await (await started(f"-m first {flags}")).every_way(name)
    assert (options.bits, options.group_size) == resolved
    assert ("are left out" in caplog.text) == (options.bits is None)
    assert load(folder / name, bits=options.bits, group_size=options.group_size).info.bits == loaded_bits


async def test_the_model_that_the_command_line_names_is_held_to_its_flags(started):
    server = await started("-m 8 --gptq-bits 4")
    assert server.first.bits == (await server.every_way("8")).bits == 4


def test_loading_options_are_remembered_for_each_model_and_a_flag_wins(tmp_path):
    def options(model, **flags):
        return LoadOptions(model=model, model_dir=tmp_path, **flags)

    def with_remembered(flags):
        return ModelManager(EngineClient(), flags, tmp_path).startup_options(flags.model)

    (tmp_path / "config-user.yaml").write_text(
        "c++ (7b)$:\n  wbits: 4\n  groupsize: None\n.*OPT:\n  n_ctx: 99\n"
    )
    remember("org_a", {"bits": 4, "context_size": 512, "threads": None}, tmp_path)
    remember("b", {"bits": 0}, tmp_path)
    assert with_remembered(options("org/a", bits=8)) == options("org/a", bits=8, context_size=512)
    for model, flags in [
        ("b", {"bits": 0}),
        ("c++ (7b)", {"bits": 4}),
        ("my-opt", {"context_size": 99}),
        ("d", {}),
    ]:
        assert with_remembered(options(model)) == options(model, **flags)

    (tmp_path / "models.yaml").write_text("halfbyte: 2")
    with pytest.raises(BadFile, match="newer halfbyte"):
        remember("b", {}, tmp_path)
    assert (tmp_path / "models.yaml").read_text() == "halfbyte: 2"
