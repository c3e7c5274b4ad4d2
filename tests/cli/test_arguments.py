import socket
import subprocess
import sys
import tomllib

import pytest

from halfbyte.modules.cli import folders
from halfbyte.modules.cli.flags.settings import server_settings
from halfbyte.modules.cli.listener import local_url, open_listener
from halfbyte.modules.cli.main import COMMANDS, main, parse
from halfbyte.modules.cli.serve import choose_model, warn_if_exposed
from halfbyte.modules.model.options import LoadOptions
from tests.server_process import CHECKOUT


def settings(line):
    return server_settings(parse(line.split()))


def test_defaults_serve_the_checkouts_models_on_loopback():
    chosen = settings("")
    assert (chosen.host, chosen.port, chosen.web_ui, chosen.ui.stream) == ("127.0.0.1", 7860, True, True)
    assert chosen.loading == LoadOptions(model="", model_dir=CHECKOUT / "models")


def test_an_installed_copy_keeps_models_in_the_data_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "__file__", str(tmp_path / "site-packages/halfbyte/modules/cli/folders.py"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    model_dir = settings("").loading.model_dir
    assert model_dir.is_relative_to(tmp_path / "home")
    assert model_dir.parts[-2:] == ("halfbyte", "models")


def test_every_loading_flag_reaches_the_options(tmp_path):
    chosen = settings(
        f"--model m --model-dir {tmp_path} --gptq-bits 3 --gptq-model-type OPT --groupsize -1 "
        "--kernels reference --cpu --threads 5 --ctx-size 99 --exact-head"
    )
    assert chosen.loading == LoadOptions(
        model="m",
        model_dir=tmp_path,
        bits=3,
        family="OPT",
        group_size=-1,
        kernels="reference",
        cpu_only=True,
        threads=5,
        context_size=99,
        exact_head=True,
    )


@pytest.mark.parametrize(
    ("alias", "flag"),
    [
        ("--wbits 4", "--gptq-bits 4"),
        ("--model_type llama", "--gptq-model-type llama"),
        ("--n_ctx 64", "--ctx-size 64"),
        ("--max_seq_len 64", "--ctx-size 64"),
        ("--subpath /llm/", "--subpath /llm"),
        ("-m a", "--model a"),
        ("--port 9", "--listen-port 9"),
        ("--port 0", "--port 0 --listen-port 0"),
        ("--host ::1", "--listen-host ::1"),
        ("--host 0.0.0.0", "--listen --listen-host 0.0.0.0"),
        ("--host Box.lan", "--listen --listen-host Box.lan"),
        ("--host 0.0.0.0 --listen", "--host 0.0.0.0 --listen-host 0.0.0.0"),
        ("--api", "--api-port 5000"),
        ("--api-blocking-port 9", "--api-port 9"),
        ("--api-streaming-port 9", "--api --api-streaming-port 9"),
    ],
)
def test_aliases(alias, flag):
    assert settings(alias) == settings(flag) != settings("")


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("--listen", "0.0.0.0"),
        ("--listen --listen-host ::", "::"),
        ("--listen-host ::1", "::1"),
        ("--listen-host localhost", "localhost"),
    ],
)
def test_listen_chooses_the_host(line, host):
    assert settings(line).host == host


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--load-in-4bit", "--gptq-bits 4"),
        ("--gptq-bits 5", "0, 2, 3, 4, 8"),
        ("--thread 2", "--thread"),
        ("--threads 0", "at least 1"),
        ("--ctx-size many", "'many'"),
        ("--groupsize 0", "-1 or a size"),
        ("--listen-port 65536", "0 to 65535"),
        ("--listen-host 0.0.0.0", "add --listen"),
        ("--port 65536", "--port: expected a whole number from 0 to 65535"),
        ("--port 1 --listen-port 2", "--port 1 contradicts --listen-port 2"),
        ("--host :: --listen-host ::1", "--host :: contradicts --listen-host ::1"),
        ("--host 127.0.0.1 --listen", "contradicts --listen"),
        ("--host=", "empty"),
        ("--cpu --kernels cuda", "contradicts"),
        ("--nowebui --no-stream", "--nowebui turns off"),
        ("--share", "--listen with --api-key"),
        ("--subpath=https://example.org/llm", "--allow-host"),
        ("--subpath=/a/../b", "such as /llm"),
        ("--max-models 0", "at least 1"),
        ("--api-key=", "empty"),
        ("--gradio-auth secret", "USER:PASSWORD"),
        ("--gradio-auth a:secret --nowebui", "--api-key"),
        ("--allow-origin example.org", "http://"),
        ("--idle-timeout nan", "minutes"),
        ("llama-7b", "--model MODEL"),
        ("bench --shape llama-tiny --tokenizer gpt2", "no use for --tokenizer"),
    ],
)
def test_a_mistake_gets_one_line(line, advice, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert advice in err and "secret" not in err
    assert err.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_accounts_come_from_the_flag_and_the_file_and_no_secret_is_in_a_repr(tmp_path, encoding):
    (tmp_path / "users").write_text("bo:secret:2, cy:secret3\r\n\r\ndé:secret4\r\n", encoding)
    chosen = settings(f"--gradio-auth al:secret1 --gradio-auth-path {tmp_path / 'users'} --api-key secret")
    assert chosen.access.accounts == {"al": "secret1", "bo": "secret:2", "cy": "secret3", "dé": "secret4"}
    assert "secret" not in repr(chosen.access)


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("", False),
        ("--listen", True),
        ("--host 0.0.0.0", True),
        ("--host 0.0.0.0 --api-key k", False),
        ("--host localhost", False),
        ("--listen --admin-key k", True),
        ("--listen --api-key k", False),
        ("--listen --gradio-auth u:p", False),
        ("--listen --gradio-auth u:p --api", True),
        ("--allow-origin *", True),
    ],
)
def test_an_open_server_warns(line, warns, caplog):
    warn_if_exposed(settings(line))
    assert ("add --api-key" in caplog.text) == warns


@pytest.mark.parametrize(("host", "allowed"), [("0.0.0.0", True), ("127.0.0.1", False)])
def test_an_open_host_answers_to_the_machines_own_names(host, allowed, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "box")
    access = settings(f"--host {host}").access
    assert access.allows_host("192.0.2.7:7860") == access.allows_host("box.local") == allowed
    assert not access.allows_host("example.org")


def test_the_idle_timeout_is_in_minutes():
    assert [settings(f"--idle-timeout {minutes}").idle_seconds for minutes in (0, 0.5)] == [None, 30]


@pytest.mark.parametrize("verbose", [[], ["--verbose"]])
def test_a_port_in_use_is_reported_before_the_model_is_looked_for(verbose, capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert main(["--model", "absent", "--listen-port", str(port), *verbose]) == 1
    err = capsys.readouterr().err
    assert f"port {port} is in use" in err.splitlines()[-1]
    assert ("Traceback" in err) == bool(verbose)


@pytest.mark.parametrize("flag", ["--port", "--listen-port"])
def test_advice_about_a_port_names_the_flag_that_was_typed(flag, capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        assert main(["--host", "127.0.0.1", flag, str(holder.getsockname()[1])]) == 1
    assert flag in capsys.readouterr().err


def test_an_os_error_names_its_file(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("halfbyte.modules.cli.serve.run", lambda args: (tmp_path / "gone").read_text())
    assert main([]) == 1
    assert capsys.readouterr().err == f"halfbyte: error: {tmp_path / 'gone'}: No such file or directory\n"


def test_port_zero_takes_a_free_port():
    with open_listener("127.0.0.1", 0) as listener:
        assert local_url(listener) == f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert listener.proto == socket.IPPROTO_TCP  # or asyncio leaves Nagle's algorithm on


@pytest.mark.parametrize(
    ("names", "chosen", "said"),
    [([], None, "--model HuggingFaceTB/"), (["a b"], "a b", "only model"), (["b", "a"], None, "a, b")],
)
def test_without_a_name_the_only_local_model_is_served(names, chosen, said, tmp_path, caplog):
    caplog.set_level("INFO", "halfbyte")
    (tmp_path / "README.md").touch()
    (tmp_path / "notes").mkdir()
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    options = choose_model(LoadOptions(model="", model_dir=tmp_path, bits=4))
    assert options == (chosen and LoadOptions(model=chosen, model_dir=tmp_path, bits=4))
    assert said in caplog.text


@pytest.mark.parametrize("command", ["", *COMMANDS])
@pytest.mark.slow
def test_help_imports_no_web_library(command):
    line = [sys.executable, "-X", "importtime", CHECKOUT / "server.py", *command.split(), "--help"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"fastapi", "gradio", "pydantic", "starlette", "uvicorn"}
    assert "--verbose" in done.stdout


def test_the_version_is_printed_before_the_server_is_imported():
    line = [sys.executable, "-X", "importtime", CHECKOUT / "server.py", "--cpu", "--version"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=True)
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert done.stdout == f"halfbyte {project['version']}\n"
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"asyncio", "torch", "yaml"}
