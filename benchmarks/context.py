"""Measures a real server's resident memory as longer and longer prompts use its context.

python -m benchmarks.context MODEL [--tokens N ...] [server flags]
Each prompt is the last one with more after it. It opens with a fact and ends by asking for that.
"""

import argparse
import random
from pathlib import Path

import httpx

from benchmarks.load import memory_mib
from tests.server_process import ServerProcess

FACT, QUESTION = "The password of the harbour gate is 7319.", "What is the password of the harbour gate?"
SHIPS, PORTS = ("ferry", "trawler", "barge", "tug"), ("Cork", "Brest", "Bergen", "Porto")


def log_lines(count: int) -> str:
    chance = random.Random(0)
    return " ".join(f"A {chance.choice(SHIPS)} left for {chance.choice(PORTS)}." for _ in range(count))


def ask(http: httpx.Client, tokens: int) -> dict:
    sample = http.post("/v1/internal/token-count", json={"text": log_lines(1000)}).json()["length"]
    text = f"{FACT} {log_lines(tokens * 1000 // sample)}\n\n{QUESTION}"
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 24, "temperature": 0}
    return http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status().json()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 4000, 16000])
    args, flags = parser.parse_known_args()
    with ServerProcess("--model", args.model.resolve(), "--nowebui", *flags) as server:
        info = server.http.get("/v1/internal/model/info").json()
        print(f"A context of {info['context_size']:,} tokens. {info['context_note']}\n")
        print("| Prompt tokens | Reused | Resident MiB | Reply |\n|--:|--:|--:|---|")
        print(f"| None yet | | {memory_mib(server):,.0f} | |", flush=True)
        for tokens in args.tokens:
            reply = ask(server.http, tokens)
            counts = f"{reply['usage']['prompt_tokens']:,} | {reply['timings']['cache_n']:,}"
            text = reply["choices"][0]["message"]["content"]
            print(f"| {counts} | {memory_mib(server):,.0f} | {text!r} |", flush=True)


if __name__ == "__main__":
    main()
