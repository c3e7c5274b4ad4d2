"""Runs every benchmark of docs/performance.md in turn. It takes about 50 minutes on 2 cores."""

import argparse
import subprocess
import sys

from benchmarks.programs import CHECKOUT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", help="its source folder; by default it is fetched")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", default="5")
    args = parser.parse_args()
    peer = ["--chart", str(CHECKOUT / "docs/performance.svg")]
    if args.llama_cpp:
        peer += ["--llama-cpp", args.llama_cpp]
    for name, *flags in (("against_llama_cpp", *peer), ("serving",), ("speculation",), ("families",)):
        common = ("--threads", args.threads, "--rounds", args.rounds)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *common, *flags], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
