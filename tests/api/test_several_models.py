"""One real server that is given nothing but its model folders, of which one is a Hugging Face cache."""

import httpx
import pytest

from tests.loaders.stores import cache_snapshot, state_of
from tests.server_process import PATIENCE_SECONDS, ServerProcess
from tests.tiny_retrievers import build_embedder, build_reranker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(scripted_model, tmp_path_factory):
    """The cache's snapshots say "night" for "**day**", but for the one that refs/main names."""
    home = tmp_path_factory.mktemp("several")
    files = {path.name: path.read_bytes() for path in scripted_model.iterdir()}
    stale = files | {"tokenizer.json": files["tokenizer.json"].replace(b"**day**", b"night")}
    for commit, contents, branch in (("a", stale, None), ("b", files, "main"), ("c", stale, None)):
        cache_snapshot(home / "cache", "Org/Scripted", commit, contents, branch)
    build_embedder(home / "models/embedder")
    build_reranker(home / "models/reranker")
    return home


@pytest.fixture(scope="module")
def server(home):
    flags = "--model-dir", home / "models", "--model-dir", home / "cache", "--nowebui", "--threads", 1
    before = state_of(home)
    with ServerProcess(*flags, "--subpath", "/llm", env={"HF_HUB_OFFLINE": "1"}, wait=False) as server:
        server.wait_for_log("API: ")
        yield server
    assert state_of(home) == before


@pytest.fixture(scope="module")
def api(server):
    """A client of the address that the server printed."""
    address = server.log.partition("API: ")[2].split()[0]
    assert address == f"{server.url}/llm/v1"
    with httpx.Client(base_url=address, timeout=PATIENCE_SECONDS, trust_env=False) as api:
        yield api


def test_a_caches_model_is_listed_and_its_id_loads_the_snapshot_of_main(api):
    ids = [model["id"] for model in api.get("models").json()["data"]]
    assert ids == ["Org/Scripted", "embedder", "reranker"]
    reply = api.post("completions", json={"model": ids[0], "prompt": "hello", "temperature": 0}).json()
    assert reply["choices"][0]["text"] == " Good **day** to you."


def test_it_embeds_and_reranks_beside_a_running_chat_with_no_reload(server, api):
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": "forever"}], "temperature": 0}
    retrieval = {
        "embeddings": {"model": "text-embedding-3-small", "input": "The fox"},
        "rerank": {"query": "fox", "documents": ["The fox", "The dog"]},
    }

    def retrieve():
        answered = [api.post(route, json=body).json()["model"] for route, body in retrieval.items()]
        assert answered == ["embedder", "reranker"]
        return set(server.children())

    (chatting,) = server.children()
    workers = retrieve()
    with api.stream("POST", "chat/completions", json=chat | {"stream": True}) as stream:
        lines = stream.iter_lines()
        next(line for line in lines if "forever" in line)
        assert retrieve() == workers and chatting in workers and len(workers) == 3
        assert server.metric("requests_running") == 1
