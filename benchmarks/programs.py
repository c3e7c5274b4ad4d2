"""Runs `halfbyte bench` and other programs, and builds the bandwidth probe."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from halfbyte.loaders.random_weights import SHAPES

CHECKOUT = Path(__file__).resolve().parents[1]
CACHE = CHECKOUT / "build/benchmarks"
HALFBYTE = (sys.executable, CHECKOUT / "server.py")
SMOL_135M, SMOL_360M = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True, slots=True)
class Work:
    """A prefill of `prompt_tokens` and a decode of `new_tokens`, either of which may be none."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    depth: int = 0
    streams: int = 1
    kv_bits: int = 16


def output_of(*command: object, **environment: str) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, capture_output=True, text=True, errors="replace", env=os.environ | environment
        )
    except FileNotFoundError:
        raise SystemExit(f"{words[0]} is needed; install it") from None
    if result.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def four_bits(model: str | Path) -> list[str]:
    """The flags that round a float model. A GGUF runs as it is."""
    return [] if Path(model).suffix == ".gguf" else ["--gptq-bits", "4"]


def run_halfbyte(model: str | Path, work: Work, threads: int, *flags: str) -> dict:
    """`model` is a folder, a shape or a GGUF. Gives bench's JSON, with the work's own rate as "rate"."""
    result = json.loads(
        output_of(
            *HALFBYTE,
            "bench",
            *(["--shape", model] if model in SHAPES else [model]),
            *four_bits(model),
            *["--kernels", "cpu", "--threads", threads, "--repeats", 1, "--json", *flags],
            *["--prompt-tokens", work.prompt_tokens, "--new-tokens", work.new_tokens],
            *["--depth", work.depth, "--streams", work.streams, "--kv-bits", work.kv_bits],
        )
    )
    return result | {"rate": result["prefill_tokens_per_second"] or result["decode_tokens_per_second"]}


def build_probe(cache: Path) -> Path:
    """A program that takes a count of threads, and prints the bytes that they read in a second."""
    probe = cache / "bandwidth"
    source = Path(__file__).with_name("bandwidth.cpp")
    output_of("c++", "-std=c++17", "-O3", "-march=native", "-pthread", source, "-o", probe)
    return probe
