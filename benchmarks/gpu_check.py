"""Runs each part of gpu_check.sh in its own process, under a time limit, and gathers one JSON file."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CARD_TESTS = [
    f"tests/kernels/cuda/test_{name}.py"
    for name in (
        *("linear", "tables", "attention", "kv_codes", "experts", "recurrent"),
        *("handoff", "layout", "models"),
    )
]
EMULATOR_ONLY = "tests/kernels/cuda/test_handoff.py::test_every_size_of_block_in_either_order"
# Those that use shared memory.
OWN_KERNELS = (
    *("product", "table_product", "attend", "attend_prompts", "prepare", "normalize"),
    *("route", "expert_product", "expert_table_product", "expand", "delta_rule"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu_check.sh", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument(
        "--rehearse", action="store_true", help="use the emulator and tiny sizes, with no GPU"
    )
    args = parser.parse_args()

    device = "emulator" if args.rehearse else args.device
    parts: dict[str, dict[str, Any]] = {}
    report = {"version": 1, "rehearsal": args.rehearse, "passed": False, "parts": parts}
    for name, seconds, command in _parts(device):
        parts[name] = _run(command, seconds * (4 if args.rehearse else 1), device)
        print(f"{name:<10}{parts[name]['status']:<14}{parts[name]['seconds']:5.0f} s", flush=True)
        _write(args.out, report)  # after each part, so that an interrupted run keeps what it has
    allowed = ("passed", "not installed") if args.rehearse else ("passed",)
    report["passed"] = all(part["status"] in allowed for part in parts.values())
    _write(args.out, report)
    for part in parts.values():
        for target in part.get("result", {}).get("targets", []):
            verdict = {True: "met", False: "MISSED", None: "rehearsed"}[target["met"]]
            print(f"{verdict:<10}{target['name']}: {target['value']:.2f}, target {target['least']}")
    print(f"Wrote {args.out}")
    return 0 if report["passed"] else 1


def _parts(device: str) -> list[tuple[str, int, list[str]]]:
    """Names, limits in seconds (590 in all) and commands."""
    work = [sys.executable, "-m", "benchmarks.gpu_work", "--device", device]
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "-ra",
        "--color=no",
        *CARD_TESTS,
    ]
    tests += ["--deselect", EMULATOR_ONLY]
    if device == "emulator":
        tests.append("--collect-only")  # ./test.sh runs them in the emulator
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # The libraries probe the driver with calls that are meant to fail.
    sanitizer = [program, "--error-exitcode", "9", "--report-api-errors", "no", "--tool"]
    only_ours = [word for kernel in OWN_KERNELS for word in ("--kernel-name", f"kne={kernel}")]
    return [
        ("check", 65, [*work, "check"]),
        ("tests", 120, tests),
        ("products", 60, [*work, "products"]),
        ("decode", 120, [*work, "decode"]),
        ("tables", 55, [*work, "tables"]),
        ("attention", 20, [*work, "attention"]),
        ("memcheck", 75, [*sanitizer, "memcheck", *work, "small"]),
        ("racecheck", 75, [*sanitizer, "racecheck", *only_ours, *work, "small"]),
    ]


def _run(command: list[str], seconds: int, device: str) -> dict[str, Any]:
    if not shutil.which(command[0]):
        return {"status": "not installed", "seconds": 0, "output": f"{command[0]} is missing"}
    environment = dict(os.environ)
    if device != "emulator":
        environment["HALFBYTE_TEST_DEVICE"] = device
    if "memcheck" in command:  # torch's pool would hide an overrun into a neighbouring tensor
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    started = time.monotonic()
    # Its own process group, so that a timeout also ends the program under the sanitizer.
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            status = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, status = process.communicate()[0], "timed out"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    part: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - started, 1)}
    lines = output.splitlines()
    if status == "passed" and any(re.search(r"\d+ (skipped|xfailed)\b", line) for line in lines):
        part["status"] = "skipped tests"  # which prove nothing of the card
    if results := [line for line in lines if line.startswith('{"')]:
        part["result"] = json.loads(results[-1])
    return {**part, "output": [line for line in lines if line not in results][-60:]}


def _write(path: Path, report: dict[str, Any]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


if __name__ == "__main__":
    sys.exit(main())
