"""The real server on two ranks: started by itself, and by torchrun as two nodes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from halfbyte.modules.cli.main import main
from halfbyte.modules.model.parallel.follower import MODULE
from tests.cli.scripted_model import SCRIPT
from tests.server_process import SERVER, ServerProcess, free_port, wait_until

pytestmark = pytest.mark.slow


def complete(server, prompt="hello"):
    return server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 20, "temperature": 0})


def text_of(response):
    return response.json()["choices"][0]["text"].strip()


def error_in_mid_stream(server, interrupt):
    body = {"prompt": "forever", "max_tokens": 100_000, "temperature": 0, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = (line.removeprefix("data: ") for line in response.iter_lines() if "{" in line)
        next(lines)
        interrupt()
        return json.loads(list(lines)[-1])["error"]["message"]


def follower_of(server):
    (follower,) = (child for child in server.children() if MODULE in child.cmdline())
    return follower


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(gone, processes)))


def test_a_killed_rank_fails_requests_and_the_model_comes_back(scripted_model):
    with ServerProcess("--model", scripted_model, "--nowebui", "--tensor-parallel", 2) as server:
        assert "2 ranks over gloo" in server.log
        with ThreadPoolExecutor() as pool:
            replies = pool.map(lambda cue: text_of(complete(server, cue)), SCRIPT)
        assert list(replies) == list(SCRIPT.values())

        processes = server.children()
        assert "Rank 1 of 2 has died" in error_in_mid_stream(server, follower_of(server).kill)
        assert all_gone(processes)
        assert text_of(complete(server)) == SCRIPT["hello"]

        processes = server.children()
        server.process.kill()
        assert all_gone(processes)


def test_too_many_ranks_are_refused_with_the_numbers_that_work(capsys):
    assert main(["bench", "--shape", "llama-tiny", "--tensor-parallel", "5", "--threads", "1"]) == 1
    assert "use from 1 to 4" in capsys.readouterr().err


def test_two_nodes_under_torchrun(scripted_model):
    meeting = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())

    def node(rank):
        program = (sys.executable, "-m", "torch.distributed.run", *meeting, "--node-rank", rank, SERVER[1])
        flags = ("--model", "scripted", "--model-dir", scripted_model.parent, "--nowebui", "--threads", 1)
        return ServerProcess(*flags, program=program, wait=not rank)

    with node(1) as other, node(0) as server:
        assert text_of(complete(server)) == SCRIPT["hello"]

        # The ranks outlive a model.
        first = follower_of(other)
        assert server.http.post("/v1/internal/model/unload").is_success
        assert all_gone([first])
        assert server.http.post("/v1/internal/model/load", json={"model_name": "scripted"}).is_success
        assert text_of(complete(server)) == SCRIPT["hello"]

        processes = server.children() + other.children()
        assert "Rank 1 of 2 has died" in error_in_mid_stream(server, follower_of(other).parent().kill)
        assert "start torchrun again" in complete(server).json()["error"]["message"]
        assert server.process.wait(60) == other.process.wait(60) == 1
        assert all_gone(processes)
