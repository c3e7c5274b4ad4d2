"""Each command runs on a tiny model, and the exit statuses are the documented ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import tomllib
from configparser import ConfigParser
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.loaders.mock_hub import MockHub
from tests.released.release import DATA, assert_holds
from tests.server_process import CHECKOUT, PATIENCE_SECONDS, wait_until
from tests.tiny_models import build_model

PROGRAM = Path(sys.executable).with_name("halfbyte")
TEXT = DATA / "text.txt"
WINDOWS = ("--window", 16, "--windows", 2)


def succeeded(result):
    assert result.status == 0, result.err
    return result.out


def test_entry_point_is_declared():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["scripts"]["halfbyte"] == "halfbyte.modules.cli.main:main"


def test_download(tmp_path):
    files = {path.name: path.read_bytes() for path in (DATA / "checkpoints/gptq").iterdir()}
    with MockHub({}) as hub:
        hub.branches["4bit"] = files
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HALFBYTE_PROGRESS": "json"}
        try:
            result = subprocess.run(
                [PROGRAM, "download", "Org/Name", "--branch", "4bit", "--model-dir", tmp_path],
                env=os.environ | settings,
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
        finally:
            hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert {name: (tmp_path / "Org_Name_4bit" / name).read_bytes() for name in files} == files
    assert json.loads(result.stdout.splitlines()[-1]).keys() >= {"task", "done", "total"}


def test_inspect_describes_the_others_when_one_model_is_unreadable(halfbyte, models):
    (models / "empty").mkdir()
    result = halfbyte("inspect", "empty", "gptq", "--model-dir", models, "--json")
    unreadable, readable = map(json.loads, result.out.splitlines())
    assert result.status == 1
    assert_holds(unreadable, {"version": 1, "model": "empty"})
    assert unreadable["error"]
    assert readable["bits"] == 4


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        ("", {"bits": 4, "group_size": 128, "act_order": True, "symmetric": True}),
        (
            "--gptq-bits 8 --groupsize 64 --no-sym --no-act-order",
            {"bits": 8, "group_size": 64, "act_order": False, "symmetric": False},
        ),
    ],
)
def test_quantize(halfbyte, tmp_path, flags, facts):
    source, out = build_model(tmp_path / "float", num_hidden_layers=1), tmp_path / "quantized"
    succeeded(
        halfbyte("quantize", source, "--out", "quantized", "--calibration", TEXT, *WINDOWS, *flags.split())
    )
    assert_holds(json.loads(succeeded(halfbyte("inspect", out, "--json"))), facts)


def test_convert_to_gptq(halfbyte, models):
    line = ("convert", "marlin", "--to", "gptq", "--model-dir", models)
    succeeded(halfbyte(*line))
    out = models / "marlin-gptq"
    assert json.loads((out / "quantize_config.json").read_text())["bits"] == 4
    assert json.loads((out / "config.json").read_text())["quantization_config"]["bits"] == 4
    with safe_open(next(out.glob("*.safetensors")), "np") as weights:
        assert weights.metadata()["halfbyte_format_version"] == "1"
        assert "model.layers.0.mlp.up_proj.g_idx" in set(weights.keys())
    assert halfbyte(*line).status != 0
    succeeded(halfbyte(*line, "--force"))


def test_convert_with_model_id_writes_marlin(halfbyte, models):
    out = models / "copy"
    assert succeeded(
        halfbyte("convert", "--model-id", models / "marlin", "--save-path", out, "--do-generation")
    )
    assert json.loads(succeeded(halfbyte("inspect", out, "--json")))["format"] == "marlin"


def test_convert_with_i_writes_fastertransformer(halfbyte, tmp_path):
    source = build_model(tmp_path / "neox", "gpt_neox", num_hidden_layers=1)
    flags = ("-o", "export", "-i_g", 2, "-p", 1, "-m_n", "tiny", "-weight_data_type", "fp32")
    succeeded(halfbyte("convert", "-i", source, *flags))
    config = ConfigParser()
    config.read(tmp_path / "export/2-gpu/config.ini")
    assert_holds(dict(config["gptneox"]), {"model_name": "tiny", "weight_data_type": "fp32"})


def test_doctor(halfbyte):
    report = json.loads(succeeded(halfbyte("doctor", "--json")))
    assert report["healthy"]
    assert "cpu" in [device["device"] for device in report["devices"]]


@pytest.mark.parametrize("subject", ["gptq", "--shape llama-tiny --act-order", "--shape opt-tiny"])
def test_bench(halfbyte, models, subject):
    flags = ("--prompt-tokens", 8, "--new-tokens", 4, "--repeats", 1, "--model-dir", models, "--json")
    report = json.loads(succeeded(halfbyte("bench", *subject.split(), *flags)))
    for key in ("decode_tokens_per_second", "prefill_tokens_per_second", "decode_weight_bytes_per_second"):
        assert report[key] > 0
    assert report["weight_bytes"] > 0
    assert report["rank_weight_bytes"]


def test_perplexity_against_itself(halfbyte, models):
    flags = ("--against", "gptq", "--text", TEXT, *WINDOWS, "--model-dir", models, "--json")
    report = json.loads(succeeded(halfbyte("perplexity", "gptq", *flags)))
    expected = {
        "windows": 2,
        "against": "gptq",
        "against_perplexity": pytest.approx(report["perplexity"], rel=1e-3),
        "perplexity_ratio": pytest.approx(1, abs=1e-3),
        "kl_divergence": pytest.approx(0, abs=1e-3),
        "top_token_agreement": 1,
    }
    assert_holds(report, expected)


def test_model_that_does_not_load_is_status_1(halfbyte, models):
    next((models / "gptq").glob("*.safetensors")).write_bytes(b"not a weight file")
    result = halfbyte("bench", models / "gptq")
    assert (result.status, result.out) == (1, "")
    assert "halfbyte: error:" in result.err
    assert "Traceback" not in result.err
    assert "Traceback" in halfbyte("bench", models / "gptq", "--verbose").err


def test_port_in_use_is_status_1(halfbyte, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = halfbyte("--listen-port", port, "--model-dir", tmp_path, "--user-data-dir", tmp_path)
    assert result.status == 1
    assert str(port) in result.err


def test_interrupted_command_is_status_130(models, tmp_path):
    pipe = tmp_path / "text"
    os.mkfifo(pipe)

    def open_pipe():
        """Succeeds once the command is waiting for its text."""
        with suppress(OSError):
            return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)

    # A shell's background jobs ignore SIGINT, and their children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([PROGRAM, "perplexity", models / "gptq", "--text", pipe]) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            writer = wait_until(open_pipe)
            process.send_signal(signal.SIGINT)
            os.close(writer)
            assert process.wait(PATIENCE_SECONDS) == 130
        finally:
            process.kill()
