"""Steps whose results are kept as files, so that a run goes on where the last one stopped."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.programs import CHECKOUT, HALFBYTE, output_of


def kept_file(path: Path, make: Callable[[Path], object]) -> Path:
    """Unless `path` exists, has `make` write it under another name, and renames that.

    A run that needs a step which another is doing waits for it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            print(f"{time.strftime('%X')} Making {path}", file=sys.stderr, flush=True)
            partial = path.with_name(f"partial-{path.name}")
            make(partial)
            partial.replace(path)
    return path


def kept_text(path: Path, text: str) -> Path:
    return kept_file(path, lambda partial: partial.write_bytes(text.encode()))


def kept_json(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    kept_file(path, lambda partial: partial.write_text(json.dumps(compute(), indent=1) + "\n"))
    return json.loads(path.read_text())


def commit() -> str:
    if not (CHECKOUT / ".git").exists():
        return "unknown"
    return output_of("git", "-C", CHECKOUT, "describe", "--always", "--dirty").strip()


def quantize(model: Path, out: Path, threads: int, *flags: object) -> dict[str, Any]:
    """Runs `halfbyte quantize`, once, and gives its time. That of a resumed run is only the last part's."""

    def run() -> dict[str, Any]:
        made, start = {"commit": commit(), "threads": threads}, time.monotonic()
        output_of(
            *HALFBYTE, "quantize", model, "--out", out, "--force", "--cpu", "--threads", threads, *flags
        )
        return made | {"seconds": round(time.monotonic() - start)}

    record = out.with_name("quantized.json")
    if not out.exists():
        record.unlink(missing_ok=True)
    return kept_json(record, run)
