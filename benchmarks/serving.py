"""Measures the real server: speed through HTTP, launch to first token, and peak memory. Linux only."""

import argparse
import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.gguf_files import gguf_file
from benchmarks.gptq_file import write_llama_gptq
from benchmarks.peer import build_programs, fetch_source
from benchmarks.programs import CACHE, CHECKOUT, HALFBYTE, SMOL_360M, Work, four_bits, run_halfbyte
from halfbyte.loaders.random_weights import shape_spec
from halfbyte.loaders.sources.locate import find_model

NEW_TOKENS = 128
CASES = ("http", "launch", "gguf")


@contextmanager
def server(
    model: Path, threads: int, *flags: str, rounded: bool = True
) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """With the page, as users run it."""
    bits = four_bits(model) if rounded else []
    command = [*HALFBYTE, "--model", model, *bits, "--threads", threads, "--port", 0, *flags]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            url = next((line.split()[1] for line in process.stdout or () if line.startswith("API:")), None)
            if url is None:
                raise SystemExit(f"the server did not start: {' '.join(map(str, command))}")
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def streamed_rate(client: httpx.Client) -> float:
    """Tokens a second as the client sees them, from sending the request to the end of the stream."""
    body = {"prompt": "Once", "max_tokens": NEW_TOKENS, "temperature": 0.7, "top_p": 0.9, "ignore_eos": True}
    started = time.perf_counter()
    with client.stream("POST", "completions", json=body | {"stream": True}) as response:
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    return chunks[-1]["timings"]["predicted_n"] / (time.perf_counter() - started)


def compare_http(model: Path, threads: int, rounds: int) -> str:
    with server(model, threads, "--speculate", "0") as (client, _):
        streamed_rate(client)
        pairs = [
            (run_halfbyte(model, Work(new_tokens=NEW_TOKENS), threads)["rate"], streamed_rate(client))
            for _ in range(rounds)
        ]
    direct, served = map(median, zip(*pairs, strict=True))
    return f"{served:.1f} tokens/s against {direct:.1f} in bench, {median(b / a for a, b in pairs):.0%}"


def launch(model: Path, threads: int, rounds: int) -> tuple[float, int]:
    """The median seconds until a first token, and the highest sum of the processes' own peaks, in bytes."""
    seconds, peaks = [], []
    for _ in range(rounds):
        started = time.perf_counter()
        with server(model, threads) as (client, process):
            client.post("completions", json={"prompt": "Hello", "max_tokens": 1}).raise_for_status()
            seconds.append(time.perf_counter() - started)
            client.post("completions", json={"prompt": [5] * 64, "max_tokens": 2}).raise_for_status()
            statuses = [
                Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children(True))
            ]
            peaks.append(1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", "".join(statuses)))))
    return median(seconds), max(peaks)


def report_7b(kind: str, model: Path, threads: int, rounds: int) -> None:
    seconds, peak = launch(model, threads, rounds)
    size = sum(file.stat().st_size for file in (model.iterdir() if model.is_dir() else [model]))
    rest = peak - size - 96 * shape_spec("llama-7b").kv_bytes_per_token
    print(f"| launch-7b-{kind} | {seconds:.1f} s |")
    print(f"| memory-7b-{kind} | {peak / 1e9:.2f} GB: the file, the KV in use and {rest / 1e9:.2f} GB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; by default it is fetched")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for two 4 GB files")
    args = parser.parse_args()
    small = find_model(SMOL_360M, args.model_dir)
    print("| Case | Result |\n|---|---|")
    if "http" in args.cases:
        print(f"| http-360m | {compare_http(small, args.threads, args.rounds)} |", flush=True)
    if "launch" in args.cases:
        print(f"| launch-360m | {launch(small, args.threads, args.rounds)[0]:.1f} s |", flush=True)
        report_7b("gptq", write_llama_gptq("llama-7b", args.cache), args.threads, args.rounds)
    if "gguf" in args.cases:
        source = args.llama_cpp or fetch_source(args.cache)
        large = gguf_file("llama-7b", "Q4_K_M", source, build_programs(source, "native"), args.cache)
        report_7b("gguf", large, args.threads, args.rounds)


if __name__ == "__main__":
    main()
