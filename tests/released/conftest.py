"""Two servers on copies of the released user data, and the entry point called in this process."""

import shutil
import signal
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from halfbyte.modules.cli.main import main
from tests.released.clients import ACCOUNT, ADMIN_KEY, ALLOWED_HOST, ALLOWED_ORIGIN, API_KEY, USER
from tests.released.release import DATA
from tests.server_process import PATIENCE_SECONDS, ServerProcess, free_port


@pytest.fixture
def halfbyte(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder, and gives its `status`, `out` and `err`."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def models(tmp_path):
    """A models folder with the released checkpoints, `gptq` and `marlin`."""
    return shutil.copytree(DATA / "checkpoints", tmp_path / "models")


def copy_of_user_data(folder):
    shutil.copytree(DATA / "user_data", folder)
    # What was deleted is kept for seven days, so the copy's deletions are dated today.
    with closing(sqlite3.connect(folder / "chats.sqlite")) as database, database:
        for table in ("chats", "messages"):
            database.execute(f"UPDATE {table} SET deleted = ? WHERE deleted IS NOT NULL", [time.time()])
    return folder


@pytest.fixture(scope="package")
def servers(scripted_model, tmp_path_factory):
    """Both start at once. Each must exit with status 0 when it is told to stop."""
    home = tmp_path_factory.mktemp("released")
    shutil.copytree(DATA / "checkpoints", home / "checkpoints")
    shutil.copytree(scripted_model, home / "models/scripted")
    broken = shutil.copytree(scripted_model, home / "models/broken")
    (broken / "model.safetensors").write_bytes(b"not a weight file")

    api_port, streaming_port = free_port(), free_port()
    scripted_flags = (
        *("--model", "scripted", "--model-dir", home / "models", "--threads", 1, "--ctx-size", 32000),
        *("--user-data-dir", copy_of_user_data(home / "with_accounts")),
        *("--api-key", API_KEY, "--admin-key", ADMIN_KEY, "--gradio-auth", ":".join(ACCOUNT)),
        *("--allow-host", ALLOWED_HOST, "--allow-origin", ALLOWED_ORIGIN),
        *("--api-port", api_port, "--api-streaming-port", streaming_port),
    )
    stored_flags = (
        *("--model", "marlin", "--model-dir", home / "checkpoints", "--kernels", "reference"),
        *("--user-data-dir", copy_of_user_data(home / "without_accounts"), "--api-key", API_KEY),
    )
    with (
        ServerProcess(*scripted_flags, wait=False) as scripted,
        ServerProcess(*stored_flags, wait=False) as stored,
    ):
        scripted.api_port, scripted.streaming_port = api_port, streaming_port
        for each in (scripted, stored):
            each.http.headers.update(USER)
            each.wait_for_log(f"{each.url}/v1")
        yield scripted, stored
        scripted.process.terminate()
        assert stored.stop(signal.SIGINT) == 0
        assert scripted.process.wait(PATIENCE_SECONDS) == 0


@pytest.fixture
def server(servers):
    """Serves `scripted`, beside a folder `broken`. It has both keys, an account and the API's own ports."""
    return servers[0]


@pytest.fixture
def stored_server(servers):
    """Serves the released checkpoints on the reference kernels, with a key and no accounts."""
    return servers[1]
