"""Times halfbyte, llama.cpp and ik_llama.cpp in turn on the same GGUFs, and prints a Markdown table."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.chart import ratio_chart
from benchmarks.gguf_files import gguf_file
from benchmarks.peer import build_programs, fetch_source
from benchmarks.programs import (
    CACHE,
    CHECKOUT,
    GRANITE_MOE,
    SMOL_360M,
    Work,
    output_of,
    read_bandwidth,
    run_halfbyte,
)
from halfbyte.loaders.random_weights import SHAPES
from halfbyte.loaders.sources.locate import find_model

PROMPT_TOKENS = 512
KINDS = ("decode", "prefill")
# A model, its quantization, and the tokens to decode.
FILES = {
    **{f"1b-{kind}": ("llama-1b", kind, 64) for kind in ("Q4_K_M", "Q4_0", "IQ4_XS", "Q6_K", "Q8_0")},
    "360m-Q4_K_M": (SMOL_360M, "Q4_K_M", 128),
    "7b-Q4_K_M": ("llama-7b", "Q4_K_M", 16),
    "granite-1b-a400m-Q4_K_M": (GRANITE_MOE, "Q4_K_M", 128),
    **{
        f"{shape}-Q4_K_M": (shape, "Q4_K_M", 32) for shape in ("qwen3-30b-a3b-12l", "qwen3.5-4b", "gemma3-4b")
    },
    "gpt-oss-20b-8l-MXFP4": ("gpt-oss-20b-8l", "MXFP4_MOE", 32),
}
# A setting leaves the race once its best round is under this share of the leader's median: after the first
# round, and after any later one. The drift is too large to choose a setting by one trial.
FIRST_CUT, LATER_CUT = 0.75, 0.9


@dataclass(frozen=True, slots=True)
class Peer:
    """A program with one choice of settings."""

    name: str
    llama_bench: Path
    flags: tuple[str, ...]

    def rates(self, gguf: Path, work: Work, threads: int) -> dict[str, float]:
        sizes = "-p", work.prompt_tokens, "-n", work.new_tokens, "-t", threads, "-r", 1
        text = output_of(self.llama_bench, "-m", gguf, *sizes, *self.flags, "-o", "json")
        # ik_llama.cpp writes notes of its own between the results.
        lines = (line for line in text.splitlines() if line.lstrip().startswith(tuple('[]{}"')))
        return {"decode" if run["n_gen"] else "prefill": run["avg_ts"] for run in json.loads("".join(lines))}

    def __str__(self) -> str:
        return f"{self.name} `{' '.join(self.flags)}`"


def all_settings(llama_cpp: Path, ik_llama_cpp: Path | None) -> list[Peer]:
    peers = [Peer("llama.cpp", llama_cpp / "llama-bench", ("-fa", flash)) for flash in ("on", "off")]
    if ik_llama_cpp:
        choices = (("-fa", flash, "-rtr", repack) for flash in "10" for repack in "10")
        peers += [Peer("ik_llama.cpp", ik_llama_cpp / "llama-bench", flags) for flags in choices]
    return peers


def race(
    name: str, gguf: Path, new_tokens: int, peers: list[Peer], args: argparse.Namespace
) -> dict[str, float]:
    """Prints a file's rows, and gives their ratios."""
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, dict[Peer, list[float]]] = {kind: {peer: [] for peer in peers} for kind in args.kinds}

    def work_for(kinds: list[str]) -> Work:
        return Work(PROMPT_TOKENS * ("prefill" in kinds), new_tokens * ("decode" in kinds))

    for index in range(args.rounds):
        # Our turn comes at another place in each round.
        turns: list[Peer | None] = [peer for peer in peers if any(peer in left for left in theirs.values())]
        turns.insert(index % (len(turns) + 1), None)
        for peer in turns:
            if peer:
                work = work_for([kind for kind, left in theirs.items() if peer in left])
                rates = peer.rates(gguf, work, args.threads)
                for kind, rate in rates.items():
                    theirs[kind][peer].append(rate)
            else:
                result = run_halfbyte(gguf, work_for(args.kinds), args.threads)
                rates = {kind: result[f"{kind}_tokens_per_second"] for kind in args.kinds}
                if "decode" in rates:
                    bandwidth = read_bandwidth(args.cache, args.threads)
                    rates["share"] = result["decode_weight_bytes_per_second"] / bandwidth
                for kind, rate in rates.items():
                    ours[kind].append(rate)
            figures = ", ".join(f"{kind} {rate:.2f}" for kind, rate in rates.items())
            print(f"{name}, {peer or result['kernels']}: {figures}", file=sys.stderr)
        for kind, left in theirs.items():
            cut = (LATER_CUT if index else FIRST_CUT) * max(map(median, left.values()))
            theirs[kind] = {peer: rounds for peer, rounds in left.items() if max(rounds) >= cut}

    ratios = {}
    for kind, left in theirs.items():
        peer, best = max(left.items(), key=lambda item: median(item[1]))
        ratio = median(mine / other for mine, other in zip(ours[kind], best, strict=True))
        share = f"{median(ours['share']):.0%}" if kind == "decode" else ""
        speeds = f"{median(ours[kind]):.1f} | {median(best):.1f}"
        print(f"| {kind} | {name} | {speeds} | {ratio:.2f}x | {share} | {peer} |", flush=True)
        ratios[f"{kind} {name}"] = ratio
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; by default it is fetched")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the folder that holds its llama-bench")
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for llama.cpp and the files")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    source = args.llama_cpp or fetch_source(args.cache)
    binaries = build_programs(source, "native")
    if not args.ik_llama_cpp:
        print("Without --ik-llama-cpp, the peer is llama.cpp alone, which is often slower", file=sys.stderr)
    peers = all_settings(binaries, args.ik_llama_cpp)
    print("| Work | File | halfbyte, tokens/s | Peer | Ratio | Share of read bandwidth | The fastest peer |")
    print("|---|---|--:|--:|--:|--:|---|")
    ratios: dict[str, float] = {}
    for name in args.files:
        model, quantization, new_tokens = FILES[name]
        folder = model if model in SHAPES else find_model(model, args.model_dir)
        gguf = gguf_file(folder, quantization, source, binaries, args.cache)
        ratios |= race(name, gguf, new_tokens, peers, args)
    if args.chart:
        args.chart.write_text(ratio_chart(dict(sorted(ratios.items()))))


if __name__ == "__main__":
    main()
