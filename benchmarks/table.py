"""Runs every benchmark of docs/performance.md in turn. Other flags go to benchmarks.same_file."""

import argparse
import subprocess
import sys

from benchmarks.programs import CHECKOUT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", help="its source folder; by default it is fetched")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", default="5")
    args, others = parser.parse_known_args()
    source = ["--llama-cpp", args.llama_cpp] if args.llama_cpp else []
    same_file = [*source, "--chart", str(CHECKOUT / "docs/performance.svg"), *others]
    benchmarks = {"same_file": same_file, "serving": source}
    for name, flags in (benchmarks | {"speculation": [], "families": []}).items():
        common = ("--threads", args.threads, "--rounds", args.rounds)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *common, *flags], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
