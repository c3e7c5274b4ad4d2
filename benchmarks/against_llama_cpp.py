"""Times halfbyte's GPTQ kernels and llama.cpp on Q4_0 in turn, and prints the medians as a Markdown table."""

import argparse
import platform
import sys
from pathlib import Path
from statistics import median

from benchmarks.gguf_files import gguf_file
from benchmarks.peer import build_programs, fetch_source
from benchmarks.programs import (
    CACHE,
    CHECKOUT,
    SMOL_135M,
    SMOL_360M,
    Work,
    read_bandwidth,
    run_halfbyte,
    run_llama_cpp,
)
from halfbyte.loaders.random_weights import SHAPES
from halfbyte.loaders.sources.locate import find_model

PREFILL = Work(prompt_tokens=512)
CASES = {
    "decode-360m": (SMOL_360M, Work(new_tokens=128)),
    "decode-1b": ("llama-1b", Work(new_tokens=64)),
    "decode-7b": ("llama-7b", Work(new_tokens=16)),
    "prefill-360m": (SMOL_360M, PREFILL),
    "prefill-1b": ("llama-1b", PREFILL),
    "prefill-7b": ("llama-7b", PREFILL),
    "long-context-135m": (SMOL_135M, Work(new_tokens=128, depth=1900)),
    "16-streams-360m": (SMOL_360M, Work(new_tokens=64, streams=16)),
    "avx2-decode-1b": ("llama-1b", Work(new_tokens=64, avx2=True)),
    "avx2-prefill-1b": ("llama-1b", Work(prompt_tokens=512, avx2=True)),
}


def compare(case: str, args: argparse.Namespace) -> None:
    """Prints the case's row."""
    name, work = CASES[case]
    model = name if name in SHAPES else find_model(name, args.model_dir)
    source = args.llama_cpp or fetch_source(args.cache)
    binaries = build_programs(source, "avx2" if work.avx2 else "native")
    gguf = gguf_file(model, "Q4_0", source, binaries, args.cache)
    ours, shares = [], []
    # Both settings run in every round: the drift is larger than their difference, so one trial can mislead.
    by_flash_attention: dict[str, list[float]] = {"on": [], "off": []}
    for _ in range(args.rounds):
        by_flash_attention["on"].append(run_llama_cpp(binaries, gguf, work, args.threads, "on"))
        result = run_halfbyte(model, work, args.threads, "--groupsize", "128" if name in SHAPES else "64")
        ours.append(result["rate"])
        if work == Work(new_tokens=work.new_tokens):
            shares.append(result["decode_weight_bytes_per_second"] / read_bandwidth(args.cache, args.threads))
        by_flash_attention["off"].append(run_llama_cpp(binaries, gguf, work, args.threads, "off"))
        peers = ", ".join(f"{rates[-1]:.1f} (-fa {choice})" for choice, rates in by_flash_attention.items())
        print(f"{case}: {ours[-1]:.1f} on {result['kernels']} against {peers}", file=sys.stderr)
    theirs = max(by_flash_attention.values(), key=median)
    ratio = median(mine / peer for mine, peer in zip(ours, theirs, strict=True))
    share = f"{median(shares):.0%}" if shares else ""
    print(f"| {case} | {median(ours):.1f} | {median(theirs):.1f} | {ratio:.2f}x | {share} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; by default it is fetched")
    runnable = [case for case, (_, work) in CASES.items() if not work.avx2 or platform.machine() == "x86_64"]
    parser.add_argument("--cases", nargs="+", choices=runnable, default=runnable)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for llama.cpp and its files")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    print(
        "| Case | halfbyte, tokens/s | llama.cpp | Ratio | Share of read bandwidth |\n|---|--:|--:|--:|--:|"
    )
    for case in args.cases:
        compare(case, args)


if __name__ == "__main__":
    main()
