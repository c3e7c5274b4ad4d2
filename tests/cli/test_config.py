"""--config and the keys in the environment, against the same settings as flags."""

import json
import os

import pytest

from halfbyte.modules.cli.flags.settings import server_settings
from halfbyte.modules.cli.main import main, parse
from tests.cli.test_arguments import settings
from tests.released.test_flags import SERVE, spellings


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return f"--config {tmp_path / 'config.yaml'}"

    return write


@pytest.mark.parametrize(
    "line",
    [*SERVE, "--host :: --port 1 --max-models 2 --subpath /llm --cpu-moe --kv-bits 8 --prompt-cache 1.5"],
)
def test_every_flag_is_a_key(line, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in spellings(line):
        document = {}
        for word in words:
            if word.startswith("--"):
                values = document.setdefault(word[2:], [])
            else:
                values.append(word)
        text = json.dumps({key: values or True for key, values in document.items()}, indent="\t")
        in_file = vars(parse(config(text).split())) | {"config": None}
        assert str(in_file).replace(f"{tmp_path}/", "") == str(vars(parse(words)))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("", ""),
        ("# nothing yet\n", ""),
        ("halfbyte: 1\nctx_size: 64\n--cpu: yes\nNowebui: false\n", "--ctx-size 64 --cpu"),
        ("api-key: 007\nmodel: no\n", "--api-key 007 --model no"),
        ("api-key: '--x'\n", "--api-key=--x"),
        ("gpu-layers: 30 60\nallow-host: a.example\n", "--gpu-layers 30 60 --allow-host a.example"),
        ("```yaml\r\nctx-size:\xa064 \r\n```\r\n", "--ctx-size 64"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(text, line, encoding, config):
    assert settings(config(text, encoding)) == settings(line)


def test_paths_start_from_the_files_folder(config, tmp_path, user_home):
    chosen = settings(
        config("model: ./a\ndraft-model: org/b\nmodel-dir: [models, ~/more]\nuser-data-dir: /d")
    )
    assert (chosen.loading.model, chosen.loading.draft_model) == (str(tmp_path / "a"), "org/b")
    assert tuple(chosen.loading.model_dirs) == (tmp_path / "models", user_home / "more")
    assert str(chosen.ui.user_data) == "/d"


@pytest.mark.parametrize(
    ("text", "typed", "same"),
    [
        ("port: 1\nthreads: 2", "--port 3", "--port 3 --threads 2"),
        ("speculate: 3", "--speculate 7", ""),  # though that is the default
        ("model: a", "-mb", "-m b"),
        ("listen-port: 1", "--port 2", "--port 2"),
        ("listen: true", "--host 127.0.0.1", "--host 127.0.0.1"),
        ("host: 127.0.0.1", "--listen", "--listen"),
        ("notebook: true", "--chat", ""),
        ("allow-host: [a, b]", "--allow-host c", "--allow-host c"),
    ],
)
def test_a_flag_wins_over_the_file(text, typed, same, config):
    assert settings(f"{typed} {config(text)}") == settings(same)


def test_the_environment_stands_between_the_flags_and_the_file(config):
    def keys(line, **environment):
        access = server_settings(parse(line.split(), environment)).access
        return access.api_key, access.admin_key

    file = config("api-key: a\nadmin-key: b")
    assert keys(file) == ("a", "b")
    assert keys(file, api_key="c\n") == ("c", "b")
    assert keys(f"{file} --api-key e", api_key="", admin_key="d") == ("e", "d")


def test_the_keys_reach_the_server_and_leave_the_environment(monkeypatch):
    seen = []
    monkeypatch.setenv("HALFBYTE_API_KEY", "a")
    monkeypatch.setenv("HALFBYTE_ADMIN_KEY", "b")
    monkeypatch.setattr("halfbyte.modules.cli.serve.run", lambda args: seen.append(server_settings(args)))
    assert main([]) == 0
    assert seen == [settings("--api-key a --admin-key b")]
    assert not {"HALFBYTE_API_KEY", "HALFBYTE_ADMIN_KEY"} & os.environ.keys()


@pytest.mark.parametrize("name", ["HALFBYTE_API_KEY", "HALFBYTE_ADMIN_KEY"])
def test_an_empty_variable_does_not_leave_the_server_open(name, monkeypatch, capsys):
    monkeypatch.setenv(name, " ")
    assert main([]) == 2
    assert f"{name} is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("cpu: true\nctx-sise: 1", "line 2: there is no setting ctx-sise; did you mean ctx-size?"),
        ("temperature: 1", "no setting temperature"),
        ("config: other.yaml", "no setting config"),
        ("port: many", "line 1: port: expected a whole number from 0 to 65535, not 'many'\n"),
        ("kernels: fast", "kernels: invalid choice: 'fast'"),
        ("cpu: maybe", "true or false"),
        ("port: [1, 2]", "one value"),
        ("port: 1\nport: 2", "line 2: port is set on line 1 too"),
        ("wbits: 4\ngptq-bits: 8", "line 1 too"),
        ("chat: true\nnotebook: true", "line 2: notebook: not allowed with"),
        ("load-in-4bit: true", "--gptq-bits 4"),
        ("cpu: true\nkernels: cuda", "config.yaml count as flags"),
        ("new-key: 1\nhalfbyte: 2", "reads format 1 alone"),
        ("version: 1", "`halfbyte: 1`"),
        ("api-key:\nport: 1", "line 1: api-key has no value"),
        ('{"api-key": null}', "has no value"),
        ("api-key: #secret", "has no value"),
        ("api-key: ${KEY}", "does not expand"),
        ("api-key: \u201csecret\u201d", "typographic quotes"),
        ("api-key: *secret", "line 1: write each"),
        ("api-key: !secret x", "not a plain value"),
        ("api-key: {secret: 1}", "not a plain value"),
        ("api-key=secret", "line 1: write each"),
        ("port: 1\napi-key:secret\n\ncpu: true", "line 2: write each"),
        ("api-key secret: 1", "line 1: write each"),
        ("port: " + "[" * 600, "not valid YAML"),
        pytest.param("#" * 2**20 + "\n", "no config file", id="large"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(text, advice, config, capsys):
    assert main(config(text).split()) == 2
    err = capsys.readouterr().err
    assert "config.yaml" in err and advice in err and err.count("\n") == 1
    assert "secret" not in err


def test_another_command_takes_the_keys_that_it_has_flags_for(config, tmp_path):
    args = parse(["remove", "this", *config("model: that\nmodel-dir: here\nport: 1").split()])
    assert (args.model, args.model_dir) == ("this", [tmp_path / "here"])
