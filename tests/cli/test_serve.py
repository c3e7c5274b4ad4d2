"""The life of a real server process: starting, failing and being stopped."""

import select
import signal
import socket
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.server_process import CHECKOUT, PATIENCE_SECONDS, ServerProcess, free_port

pytestmark = pytest.mark.slow


def assert_stops_cleanly(server, number):
    children = server.children()
    assert server.stop(number) == 0
    assert not [child for child in children if child.is_running()]
    assert "Traceback" not in server.log


def first_answer(server, path):
    def answer():
        with suppress(httpx.ConnectError):
            return server.http.get(path)

    return server.wait_until(answer)


def test_the_only_local_model_is_served_without_torch_in_front_until_ctrl_c_in_mid_stream(scripted_model):
    program = (sys.executable, "-X", "importtime", CHECKOUT / "server.py")
    with ServerProcess("--model-dir", scripted_model.parent, "--ctx-size", 32768, program=program) as server:
        assert server.http.get("/health").status_code == 200
        assert server.http.get("/").status_code == 200
        assert server.http.get("/v1/completions").status_code == 405  # the page hides no route of the API
        sockets = psutil.Process(server.process.pid).net_connections()
        assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", server.port)]

        body = {"prompt": "forever", "max_tokens": 30000, "stream": True}
        with (
            socket.create_connection(("127.0.0.1", server.port)) as unfinished,
            server.http.stream("POST", "/v1/completions", json=body) as stream,
        ):
            unfinished.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            )
            lines = stream.iter_lines()
            assert "forever" in next(lines)
            assert server.children()
            assert_stops_cleanly(server, signal.SIGINT)
            assert any('"error"' in line for line in lines)

        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in server.log.splitlines()}
        assert {"gradio", "uvicorn"} <= imported
        assert not {"torch", "transformers"} & imported


def test_sigterm_lets_a_stream_finish_and_refuses_new_requests(scripted_model):
    with ServerProcess("--model", scripted_model, "--ctx-size", 32768, "--nowebui") as server:
        (worker,) = server.children()
        body = {"prompt": "forever", "max_tokens": 2000, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            worker.suspend()  # so that the stream is still open, however slow this test is
            server.process.send_signal(signal.SIGTERM)
            server.wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.http.post("/v1/completions", json=body).status_code == 503
            worker.resume()
            text = stream.read().decode()
        assert text.count("forever") == 2000 and text.endswith("[DONE]\n\n")
        assert server.process.wait(PATIENCE_SECONDS) == 0 and not worker.is_running()


def test_accounts_guard_the_pages_port_and_the_key_guards_the_apis_own():
    ports = free_port(), free_port()
    flags = (
        "--api-port",
        ports[0],
        "--api-streaming-port",
        ports[1],
        "--api-key",
        "k",
        "--gradio-auth",
        "ann:pw",
    )
    with ServerProcess(*flags) as server:
        key = {"Authorization": "Bearer k"}
        for path in ("/", "/config", "/gradio_api/queue/data", "/ui/status"):
            assert server.http.get(path, headers=key).status_code == 401
        server.http.post("/login", data={"username": "ann", "password": "pw"})
        assert server.http.get("/").status_code == server.http.get("/v1/models").status_code == 200
        for url in (f"http://127.0.0.1:{port}" for port in ports):
            assert server.http.get(f"{url}/v1/models").status_code == 401
            assert server.http.get(f"{url}/v1/models", headers=key).status_code == 200
            assert server.http.get(f"{url}/config", headers=key).status_code == 404


def test_the_port_answers_during_a_download_and_sigterm_ends_it():
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        with ServerProcess("--model", "some/model", "--nowebui", env=env, wait=False) as server:
            server.wait_until(lambda: select.select([silent_hub], [], [], 0)[0])
            assert first_answer(server, "/health").status_code == 503
            assert server.url not in server.log
            assert_stops_cleanly(server, signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_both_processes_are_still_importing(scripted_model, number):
    with ServerProcess("--model", scripted_model, wait=False) as server:
        server.wait_until(server.children)
        assert_stops_cleanly(server, number)


def test_a_model_that_does_not_load_ends_the_server(tmp_path):
    with ServerProcess("--model", tmp_path / "absent", "--nowebui", wait=False) as server:
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert server.log.startswith("halfbyte: error:")
        assert "absent" in server.log
        assert server.log.count("\n") <= 2


def test_with_no_model_the_api_starts_and_says_how_to_get_one():
    with ServerProcess("--nowebui") as server:
        assert "--model HuggingFaceTB/" in server.log
        assert server.http.get("/health").status_code == 503
        assert server.http.get("/").text == "halfbyte is running\n"
        assert_stops_cleanly(server, signal.SIGINT)
