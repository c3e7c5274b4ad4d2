"""Runs every benchmark of docs/performance.md in turn. It takes about 90 minutes on 2 cores."""

import argparse
import subprocess
import sys

from benchmarks.programs import CHECKOUT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", help="its source folder; by default it is fetched")
    parser.add_argument("--ik-llama-cpp", help="the folder that holds its llama-bench")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", default="5")
    args = parser.parse_args()
    source = ["--llama-cpp", args.llama_cpp] if args.llama_cpp else []
    same_file = [*source, "--chart", str(CHECKOUT / "docs/performance.svg")]
    if args.ik_llama_cpp:
        same_file += ["--ik-llama-cpp", args.ik_llama_cpp]
    benchmarks = {"same_file": same_file, "against_llama_cpp": source, "serving": source}
    for name, flags in (benchmarks | {"speculation": [], "families": []}).items():
        common = ("--threads", args.threads, "--rounds", args.rounds)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *common, *flags], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
