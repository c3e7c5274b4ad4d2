"""benchmarks/gpu_check.sh, as far as it goes without a card. `--rehearse` runs both halves together."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import pytest

from benchmarks import gpu_check, gpu_work
from halfbyte.kernels.cuda import handoff
from tests.kernels.cuda.emulator import EmulatedGpu

pytestmark = pytest.mark.slow

# Stands in for the interpreter's children and for the sanitizer.
STAND_IN = """#!/bin/sh
case "$*" in
    *racecheck*) echo "1 hazard"; exit 9 ;;
    *decode) sleep 60 ;;
    *products) echo '{"targets": [{"name": "speed", "value": 3, "least": 3.2, "met": false}]}' ;;
    *pytest*) echo "on $HALFBYTE_TEST_DEVICE" ;;
esac
"""


@pytest.mark.parametrize(
    ("part", "targets"),
    [("time_products", 3), ("decode", 3), ("tables", 0), ("time_attention", 0), ("small", 0)],
)
def test_each_part_runs_in_the_emulator_and_claims_no_target(compiler, part, targets):
    result = json.loads(json.dumps(getattr(gpu_work, part)(EmulatedGpu(compiler))))
    assert result["passed"]
    assert [target["met"] for target in result.get("targets", [])] == [None] * targets


@pytest.mark.parametrize("part", [gpu_work.decode, gpu_work.tables])
def test_a_wrong_fused_decode_step_fails_the_check(compiler, monkeypatch, part):
    monkeypatch.setattr(gpu_work, "_decode_rates", lambda *_: defaultdict(lambda: 1.0))
    receive = handoff._Linear.receive

    def with_another_gain(linear, measure):
        linear.product.handoff.gain *= 1.5
        return receive(linear, measure)

    monkeypatch.setattr(handoff._Linear, "receive", with_another_gain)
    assert not part(EmulatedGpu(compiler))["passed"]


def test_failures_timeouts_and_results_all_reach_the_report(tmp_path, monkeypatch, capsys):
    program, out = tmp_path / "compute-sanitizer", tmp_path / "report.json"
    program.write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(out), "--device", "cuda:1"])
    parts = gpu_check._parts("cuda:1")
    assert sum(seconds for _, seconds, _ in parts) < 10 * 60
    hurried = [(name, 0.2 if name == "decode" else seconds, command) for name, seconds, command in parts]
    monkeypatch.setattr(gpu_check, "_parts", lambda device: hurried)

    assert gpu_check.main() == 1
    report = json.loads(out.read_text())
    statuses = [part["status"] for part in report["parts"].values()]
    assert statuses == ["passed", "passed", "passed", "timed out", "passed", "passed", "passed", "failed"]
    assert report["parts"]["tests"]["output"] == ["on cuda:1"]
    assert "MISSED    speed: 3.00, target 3.2" in capsys.readouterr().out


def test_a_skipped_test_fails_the_check(tmp_path):
    (test := tmp_path / "test_one.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip()"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider", str(test)]
    assert gpu_check._run(command, 120, "emulator")["status"] == "skipped tests"
    assert gpu_check._run([*command, "-k", "not test_b"], 120, "emulator")["status"] == "passed"


def test_the_cards_tests_use_no_data_from_outside_the_repository():
    code = "import importlib, sys; list(map(importlib.import_module, sys.argv[1:])); print(*sys.modules)"
    names = [path.removesuffix(".py").replace("/", ".") for path in gpu_check.CARD_TESTS]
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, *names], cwd=gpu_check.ROOT, text=True
    ).split()
    assert set(names) <= set(loaded) and "tests.shared" not in loaded


def test_the_script_starts_from_any_folder(tmp_path):
    command, environment = (
        [gpu_check.ROOT / "benchmarks/gpu_check.sh", "--help"],
        {**os.environ, "PYTHON": sys.executable},
    )
    assert "--rehearse" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
