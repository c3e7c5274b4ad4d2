"""The front process refuses a bad GGUF itself, before any worker starts or stops."""

import subprocess
from types import SimpleNamespace

import pytest

from halfbyte.modules.api.guard import IS_ADMIN
from halfbyte.modules.api.service import Service
from halfbyte.modules.engine.errors import LoadFailed
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager
from tests.gguf_writer import tiny_llama
from tests.server_process import SERVER
from tests.serving.test_load_options import RecordingEngine


@pytest.fixture
def cut(tmp_path):
    whole = tiny_llama(width=32).write(tmp_path / "whole.gguf")
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-100])
    return tmp_path / "cut.gguf"


@pytest.mark.anyio
async def test_the_loaded_model_stays(cut, tmp_path, monkeypatch):
    engine = RecordingEngine()
    models = ModelManager(engine, LoadOptions(model="", model_dir=tmp_path), tmp_path)
    monkeypatch.setattr(RecordingEngine, "info", await models.load(await models.options("whole")))
    with pytest.raises(LoadFailed, match=r"cut\.gguf is truncated"):
        await models.load(await models.options("cut"))
    await models.load(await models.options("whole"))
    assert [options.model for options in engine.loads] == ["whole", "whole"]


@pytest.mark.anyio
async def test_the_loaded_model_stays_when_a_request_names_it(cut, tmp_path, monkeypatch):
    models = ModelManager(RecordingEngine(), LoadOptions(model="", model_dir=tmp_path), tmp_path)
    monkeypatch.setattr(RecordingEngine, "info", await models.load(await models.options("whole")))
    with pytest.raises(LoadFailed, match=r"cut\.gguf is truncated"):
        await Service(models, tmp_path).model_named(SimpleNamespace(scope={IS_ADMIN: True}), "cut")


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "-m cut.gguf --port 0 --user-data-dir user",
        "-m whole.gguf --draft-model cut.gguf --port 0 --user-data-dir user",
        "inspect cut.gguf",
        "bench cut.gguf",
        "perplexity cut.gguf --text text",
        "perplexity whole.gguf --against cut.gguf --text text",
        "convert cut.gguf --to float",
        "quantize cut.gguf --out out",
    ],
)
def test_every_command_says_so_before_it_imports_anything_large(cut, tmp_path, line):
    (tmp_path / "text").write_text("Some text")
    command = [SERVER[0], "-X", "importtime", SERVER[1], *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"{cut} is truncated" in result.stderr.splitlines()[-1]
    assert not {"torch", "gradio", "fastapi"} & set(result.stderr.split())
