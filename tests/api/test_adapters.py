"""One real server with --lora, and more adapters in its model folder."""

import shutil

import pytest
import torch

from tests.server_process import ServerProcess
from tests.tiny_adapters import build_adapter, merged_logits
from tests.tiny_models import CHATML, build_model, edit_json

pytestmark = pytest.mark.slow

PROMPT = list(range(5, 45))
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def expected(home):
    """The log probability of the likeliest next token, by each name that a client may send."""
    base = build_model(home / "models/tiny-base", chat_template=CHATML)
    spreads = {"models/tiny-base": 0, "elsewhere/given": 0.06, "models/pirate": 0.08}
    values = {}
    for seed, (path, spread) in enumerate(spreads.items()):
        model = build_adapter(home / (path if spread else "unused"), base, seed, spread)
        values[path.partition("/")[2]] = float(torch.log_softmax(merged_logits(model, PROMPT)[-1], 0).max())
    return values


@pytest.fixture(scope="module")
def server(home, expected):
    flags = "--model-dir", home / "models", "--lora", home / "elsewhere/given", "--nowebui", "--threads", 1
    with ServerProcess("--model", "tiny-base", *flags) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, model):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    return server.http.post("/v1/completions", json=body)


def test_each_name_gets_its_own_weights_with_no_reload(server, expected):
    assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == [
        "given",
        "tiny-base",
        "pirate",
    ]
    for sent, meant in [
        *zip(expected, expected, strict=True),
        ("gpt-4o", "given"),
        ("Pirate:latest", "pirate"),
    ]:
        reply = complete(server, sent).json()
        assert reply["model"] == meant
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([expected[meant]], abs=0.02)
    assert server.http.get("/v1/models/pirate").json()["max_model_len"] == 512
    assert server.log.count("Loaded tiny-base") == 1
    assert server.http.get("/v1/internal/model/info").json()["lora_names"] == ["given"]


def test_every_protocol_knows_an_adapters_name(server):
    for path, body in {
        "/v1/chat/completions": CHAT,
        "/v1/messages": CHAT,
        "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
        "/api/chat": {"messages": CHAT["messages"], "stream": False, "options": {"num_predict": 2}},
        "/completion": {"prompt": "Hello", "n_predict": 2},
    }.items():
        assert server.http.post(path, json={"model": "pirate", **body}).json()["model"] == "pirate"
    assert "pirate:latest" in [each["name"] for each in server.http.get("/api/tags").json()["models"]]
    assert "completion" in server.http.post("/api/show", json={"model": "pirate"}).json()["capabilities"]


def test_a_new_folder_is_served_at_once_and_a_bad_one_is_refused(server, home, expected):
    folder = shutil.copytree(home / "models/pirate", home / "models/new")
    server.wait_until(lambda: complete(server, "new").json()["model"] == "new")
    edit_json(folder / "adapter_config.json", use_dora=True)
    refusal = complete(server, "new")
    assert refusal.status_code == 400 and "use_dora" in refusal.json()["error"]["message"]
    shutil.rmtree(folder)
    assert complete(server, str(home / "unused")).json()["model"] == "given"  # a name is never a path
