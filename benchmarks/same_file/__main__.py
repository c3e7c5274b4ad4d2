"""Times halfbyte, llama.cpp and ik_llama.cpp in turn on the same GGUFs, and prints a Markdown table.

Each round is kept in --results at once, and is not run twice.
"""

import argparse
import platform
import re
import sys
from fnmatch import filter as matching
from functools import partial
from pathlib import Path

from benchmarks.chart import ratio_chart
from benchmarks.gguf_files import gguf_file
from benchmarks.peer import RELEASE, build_programs, fetch_source, source_of
from benchmarks.programs import CACHE, CHECKOUT, build_probe, output_of
from benchmarks.same_file.peers import IK, LLAMA_CPP, Build
from benchmarks.same_file.report import ratios, table
from benchmarks.same_file.results import Results, Setup, read_results, resume_results
from benchmarks.same_file.rows import MAIN_ROWS, ROWS, Row
from benchmarks.same_file.run import Run
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.random_weights import SHAPES
from halfbyte.loaders.sources.locate import find_model
from halfbyte.modules.cli.flags.parser import integer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_file", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", type=Path, metavar="DIR", help="its source folder; by default it is fetched")
    add("--ik-llama-cpp", type=Path, metavar="DIR", help="the folder that holds its llama-bench")
    add("--ik-llama-cpp-avx2", type=Path, metavar="DIR", help="the same, of a build for AVX2 alone")
    add("--ik-version", help="its commit, if its source is not a git checkout")
    others = ", ".join(name for name in ROWS if name not in MAIN_ROWS)
    names = f"names, or patterns such as 'decode-*'. By default {', '.join(MAIN_ROWS)}. Others are {others}"
    add("--rows", nargs="+", default=list(MAIN_ROWS), metavar="ROW", help=names)
    add("--threads", type=integer(1), default=2)
    add("--rounds", type=integer(1), default=5)
    stage = parser.add_mutually_exclusive_group().add_argument
    stage("--only-race", action="store_true", help="only try the peers' settings, for a later run")
    stage("--only-report", action="store_true", help="measure nothing")
    stage("--again", action="store_true", help="drop the rows' rounds first, and keep their trials")
    add("--model-dir", type=Path, default=CHECKOUT / "models")
    add("--cache", type=Path, default=CACHE, help="for llama.cpp and the files")
    add("--results", type=Path, metavar="FILE", help="by default same_file.json in the cache")
    add("--chart", type=Path, metavar="FILE", help="an SVG file to draw the ratios in")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.rows if not matching(ROWS, pattern)]:
        parser.error(f"there is no row {unknown[0]}; --help lists them")
    if not args.ik_llama_cpp and (args.ik_llama_cpp_avx2 or args.ik_version):
        parser.error("--ik-llama-cpp-avx2 and --ik-version go with --ik-llama-cpp")
    for folder in filter(None, (args.ik_llama_cpp, args.ik_llama_cpp_avx2)):
        if not (folder / "llama-bench").is_file():
            parser.error(f"{folder} holds no llama-bench")
    args.results = args.results or args.cache / "same_file.json"
    return args


def chosen_rows(args: argparse.Namespace) -> dict[str, Row]:
    """Those that can run here."""
    rows = {name: ROWS[name] for pattern in args.rows for name in matching(ROWS, pattern)}
    if not args.ik_llama_cpp:
        print("Without --ik-llama-cpp, the peer is llama.cpp alone, which is often slower", file=sys.stderr)
    is_x86 = platform.machine() == "x86_64"
    if not is_x86 or (args.ik_llama_cpp and not args.ik_llama_cpp_avx2):
        for name in [name for name, row in rows.items() if row.avx2]:
            print(
                f"{name} is left out: it needs {'--ik-llama-cpp-avx2' if is_x86 else 'x86'}", file=sys.stderr
            )
            del rows[name]
    return rows


def commit_of(source: Path) -> str | None:
    if not (source / ".git").exists():
        return None
    return output_of("git", "-C", source, "describe", "--always", "--dirty", "--exclude=*").strip()


def setup_of(args: argparse.Namespace) -> Setup:
    peers = {LLAMA_CPP: (commit_of(args.llama_cpp) or args.llama_cpp.name) if args.llama_cpp else RELEASE}
    if args.ik_llama_cpp:
        if not (version := args.ik_version or commit_of(source_of(args.ik_llama_cpp))):
            raise SystemExit("ik_llama.cpp's source is not a git checkout; name its commit with --ik-version")
        peers[IK] = version
    about = output_of("lscpu", LC_ALL="C")
    # A virtual machine may hide the processor's name, but not its numbers.
    fields = re.findall(r"^\s*(Model name|CPU family|Model):\s*(.+)", about, re.MULTILINE)
    processor = ", ".join(
        value if key == "Model name" else f"{key.removeprefix('CPU ').lower()} {value}"
        for key, value in fields
    )
    return Setup(processor, args.threads, peers)


def measure(args: argparse.Namespace) -> Results:
    rows, results = chosen_rows(args), resume_results(args.results, setup_of(args))
    args.cache.mkdir(parents=True, exist_ok=True)
    source = args.llama_cpp or fetch_source(args.cache)
    native = build_programs(source, "native")
    folders = {(LLAMA_CPP, False): native, (IK, False): args.ik_llama_cpp, (IK, True): args.ik_llama_cpp_avx2}
    if any(row.avx2 for row in rows.values()):
        folders[LLAMA_CPP, True] = build_programs(source, "avx2", ["llama-bench"])
    builds = {
        (peer, avx2): Build(peer, folder, args.cache / f"driver-{peer}{'-avx2' * avx2}")
        for (peer, avx2), folder in folders.items()
        if folder
    }

    def file_of(row: Row, layers: int | None) -> Path:
        model = row.model if row.model in SHAPES else find_model(row.model, args.model_dir)
        return gguf_file(model, row.quantization, source, native, args.cache, layers)

    probe = partial(output_of, build_probe(args.cache), args.threads)
    run = Run(results, commit_of(CHECKOUT) or "unknown", builds, file_of, lambda: float(probe()))
    for name in rows.keys() & results.records.keys() if args.again else ():
        results.records[name].rounds.clear()
    results.save()
    for name, row in rows.items():
        settings = run.trials(name, row)
        if not args.only_race:
            run.rounds(name, row, args.rounds)
        elif settings:
            print(f"{name}: {'; '.join(map(str, settings))}", flush=True)
    return results


def main() -> None:
    args = parse_arguments()
    try:
        results = read_results(args.results) if args.only_report else measure(args)
    except HalfbyteError as error:
        raise SystemExit(str(error)) from None
    if not args.only_race:
        print(table(results))
    if args.chart:
        args.chart.write_text(ratio_chart(ratios(results)))


if __name__ == "__main__":
    main()
