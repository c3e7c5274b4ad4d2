"""Runs the real server in a process of its own, on a free loopback port."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

CHECKOUT = Path(__file__).resolve().parents[1]
SERVER = (sys.executable, CHECKOUT / "server.py")
PATIENCE_SECONDS = 120  # only a failing test waits this long


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, describe=lambda: ""):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.05)
    return value


class ServerProcess:
    """`with ServerProcess("--model", folder, "--nowebui") as server:` starts it and waits until it is ready.

    Its model folder is an empty one, unless the arguments name another or `model_dir=False` leaves the
    program's default. `log` has all that it has printed.
    """

    def __init__(self, *arguments, program=SERVER, port=None, model_dir=True, env=None, cwd=None, wait=True):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_SECONDS, trust_env=False)
        self._wait = wait
        self._scratch = tempfile.TemporaryDirectory(prefix="halfbyte-")
        self._log_file = Path(self._scratch.name, "log")
        self._last_log = ""
        needs_folder = model_dir and "--model-dir" not in arguments
        folder = ("--model-dir", Path(self._scratch.name, "models")) if needs_folder else ()
        folder += ("--user-data-dir", Path(self._scratch.name, "user_data"))
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in (*program, "--listen-port", self.port, *folder, *arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd or self._scratch.name,
                env=os.environ | (env or {}),
                start_new_session=True,
            )

    def __enter__(self):
        try:
            if self._wait:
                self.wait_for_log(f"{self.url}/v1")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        with suppress(FileNotFoundError):
            self._last_log = self._log_file.read_text(errors="replace")
        return self._last_log

    def wait_until(self, condition):
        """Returns the first true value of `condition()`. Fails at once if the server exits first."""
        value = wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.returncode is None, f"the server exited with status {self.process.returncode}"
        return value

    def wait_for_log(self, text):
        self.wait_until(lambda: text in self.log)

    def metric(self, name):
        samples = dict(line.rsplit(" ", 1) for line in self.http.get("/metrics").text.splitlines())
        return float(samples.get(f"halfbyte_{name}", 0))

    def children(self):
        if self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_children(self, number):
        for child in self.children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def stop(self, number=signal.SIGINT):
        """Signals the process group, as a terminal does, and returns the exit status."""
        os.killpg(self.process.pid, number)
        return self.process.wait(PATIENCE_SECONDS)

    def close(self):
        self.signal_children(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.http.close()
        print(self.log)  # pytest shows it if the test has failed
        self._scratch.cleanup()
