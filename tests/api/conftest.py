import shutil

import pytest
from openai import OpenAI

from halfbyte.modules.api.app import create_app
from halfbyte.modules.api.metrics import Metrics
from halfbyte.modules.api.service import Service
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager
from tests.server_process import ServerProcess
from tests.tiny_models import CHATML, build_model

CONTEXT = 8192
API_KEY, ADMIN_KEY = "api-secret", "admin-secret"


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    models = tmp_path_factory.mktemp("api") / "models"
    return build_model(models / "tiny", chat_template=CHATML, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="package")
def server(folder):
    user_data = folder.parent.parent / "user_data"
    (user_data / "characters").mkdir(parents=True)
    (user_data / "characters" / "ann.yaml").write_text(
        "name: Ann\ncontext: '{{char}} cooks.'\ngreeting: Hi {{user}}"
    )
    flags = ("--model", "tiny", "--model-dir", folder.parent, "--kernels", "reference", "--nowebui")
    flags += ("--user-data-dir", user_data, "--threads", 1)
    with ServerProcess(*flags, env={"OMP_NUM_THREADS": "1"}) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def client(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def keyed_server(folder, tmp_path_factory):
    """It has the models first, second and broken, and both keys. A test leaves it with first loaded."""
    models = tmp_path_factory.mktemp("keyed") / "models"
    for path in (models / "first", models / "second", models / "broken", models.parent / "outside"):
        shutil.copytree(folder, path)
    (models / "broken" / "model.safetensors").write_bytes(b"damaged")
    flags = (
        "--model",
        "first",
        "--model-dir",
        models,
        "--ctx-size",
        128,
        "--threads",
        1,
        "--nowebui",
        "--verbose",
    )
    with ServerProcess(*flags, "--api-key", API_KEY, "--admin-key", ADMIN_KEY) as server:
        server.http.headers.update(bearer(ADMIN_KEY))
        yield server
        assert API_KEY not in server.log and ADMIN_KEY not in server.log


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def app_of(engine, folder):
    """The API in this process, with no guard."""
    models = ModelManager(engine, LoadOptions(model="", model_dir=folder), folder)
    return create_app(Service(models, folder), Metrics(engine))
