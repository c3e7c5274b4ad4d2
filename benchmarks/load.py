"""Shows that a real server holds up: under many clients, huge requests, a killed worker and reloading.

python -m benchmarks.load MODEL [--only clients|stalls|kill|cycles|follow-up] [server flags]
It exits with 1 if a check fails.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.stalls import WORDS, beside_streams, cases
from tests.server_process import PATIENCE_SECONDS, ServerProcess

PROMPT_TOKENS, REPLY_TOKENS = 28, 6  # together just over a page, so that each request leaves one cached
HEALTH_SECONDS, PAUSE_SECONDS, TOKENIZE_SECONDS = 0.1, 1, 1


def check(holds: bool, finding: str) -> bool:
    print(f"{'ok  ' if holds else 'FAIL'} {finding}", flush=True)
    return holds


def memory_mib(server: ServerProcess) -> float:
    """Resident, in the server and its worker together."""
    processes = [psutil.Process(server.process.pid), *server.children()]
    return sum(process.memory_info().rss for process in processes) / 2**20


def case(number: int) -> dict:
    """Odd ones are seeded, and even ones greedy."""
    prompt = random.Random(number).choices(range(10, 380), k=PROMPT_TOKENS)
    sampling = {"temperature": number % 2, "seed": number, "top_p": 0.9}
    return {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, **sampling}


async def complete(http: httpx.AsyncClient, body: dict, abandon: bool) -> tuple[int, str]:
    """An abandoned request asks for a long reply, and leaves after its first chunk."""
    body = body | {"stream": True, "max_tokens": 1000} if abandon else body
    async with http.stream("POST", "/v1/completions", json=body) as response:
        text = ""
        async for line in response.aiter_lines():
            if response.is_success and (data := line.removeprefix("data: ")) not in ("", "[DONE]"):
                chunk = json.loads(data)
                if "error" in chunk:
                    return 500, text
                text += chunk["choices"][0]["text"]
                if abandon:
                    break
        return response.status_code, text


def many_clients(server: ServerProcess, args: argparse.Namespace) -> list[bool]:
    """Each case is sent four times, far apart: there are more of them than the prefix cache holds."""
    distinct = warm_up = args.requests // 4
    statuses: Counter[int] = Counter()
    whole: defaultdict[int, set[str]] = defaultdict(set)
    partial: list[tuple[int, str]] = []
    memory: list[float] = []
    numbers = iter(range(args.requests))
    abandoned = set(random.Random(0).sample(range(args.requests), args.requests // 5))

    async def client() -> None:
        async with httpx.AsyncClient(base_url=server.url, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            for number in numbers:
                body = case(number % distinct) | {"stream": number % 3 > 0}
                status, text = await complete(http, body, number in abandoned)
                statuses[status] += 1
                if number in abandoned:
                    partial.append((number % distinct, text))
                else:
                    whole[number % distinct].add(text)
                if statuses.total() >= warm_up and statuses.total() % 25 == 0:
                    memory.append(memory_mib(server))

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(args.clients)))

    started = time.perf_counter()
    asyncio.run(crowd())
    seconds = time.perf_counter() - started
    time.sleep(1)
    pages, cancelled = server.metric("kv_pages_used"), server.metric('requests_total{reason="cancelled"}')
    for number in range(min(distinct, 32)):
        whole[number].add(server.http.post("/v1/completions", json=case(number)).json()["choices"][0]["text"])
    mixed = sum(len(texts) > 1 for texts in whole.values()) + sum(
        not (text.startswith(start) or start.startswith(text.rstrip("\ufffd")))
        for number, start in partial
        for text in whole[number]
    )
    spread = max(memory) / min(memory) - 1
    return [
        check(set(statuses) == {200}, f"{args.clients} clients, {seconds:.0f} s, statuses {dict(statuses)}"),
        check(mixed == 0, f"{mixed} texts differ from the same request's elsewhere, or alone"),
        check(cancelled == len(abandoned), f"{len(abandoned)} abandoned, {cancelled:.0f} cancelled"),
        check(pages == 0, f"{pages:.0f} KV pages still in use"),
        check(
            spread <= 0.05,
            f"after {warm_up} requests, {min(memory):.0f} to {max(memory):.0f} MiB ({spread:.1%})",
        ),
    ]


def stalls(server: ServerProcess, args: argparse.Namespace) -> list[bool]:
    results = []
    for name, heavy in cases():
        if args.case in name:
            status, seconds, waits = asyncio.run(beside_streams(server.url, heavy))
            quick = waits.health < HEALTH_SECONDS and waits.tokenize < TOKENIZE_SECONDS
            holds = quick and waits.pause <= PAUSE_SECONDS and waits.statuses == {200} and status < 500
            met = f"health {waits.health:.3f} s, pause {waits.pause:.2f} s, tokenize {waits.tokenize:.2f} s"
            results.append(check(holds, f"{name}: {status} in {seconds:.1f} s; {met}"))
    return results


def killed_worker(server: ServerProcess, args: argparse.Namespace) -> list[bool]:
    expected = server.http.post("/v1/completions", json=case(0)).json()["choices"]
    with server.http.stream(
        "POST", "/v1/completions", json=case(0) | {"stream": True, "max_tokens": None}
    ) as stream:
        lines = stream.iter_lines()
        next(lines)
        server.children()[0].kill()
        killed = time.perf_counter()
        told = any('"error"' in line for line in lines)
    again = server.http.post("/v1/completions", json=case(0)).json().get("choices")
    seconds = time.perf_counter() - killed
    return [
        check(
            told and again == expected,
            f"killed in mid-stream: an error event, an answer {seconds:.1f} s later",
        )
    ]


def load_cycles(server: ServerProcess, args: argparse.Namespace) -> list[bool]:
    loaded, unloaded = [], []
    for _ in range(args.cycles):
        server.http.post("/v1/internal/model/unload").raise_for_status()
        unloaded.append(memory_mib(server))
        server.http.post("/v1/internal/model/load", json={"model_name": args.model.name}).raise_for_status()
        server.http.post("/v1/completions", json=case(0)).raise_for_status()
        loaded.append(memory_mib(server))
    return [
        check(
            sizes[-1] <= 1.05 * sizes[0],
            f"{args.cycles} cycles, {state}: {sizes[0]:.0f} MiB, then {sizes[-1]:.0f}",
        )
        for state, sizes in (("loaded", loaded), ("unloaded", unloaded))
    ]


def follow_up(server: ServerProcess, args: argparse.Namespace) -> list[bool]:
    def turn(messages: list[dict]) -> tuple[float, int, dict]:
        """The client's wait for the first token, the prompt's length, and the reply."""
        body = {"messages": messages, "max_tokens": 24, "temperature": 0, "stream": True}
        started, waited, text = time.perf_counter(), 0.0, ""
        with server.http.stream("POST", "/v1/chat/completions", json=body) as stream:
            for line in filter(lambda line: line.startswith("data: {"), stream.iter_lines()):
                chunk = json.loads(line.removeprefix("data: "))
                text += chunk["choices"][0]["delta"].get("content", "")
                waited = waited or (time.perf_counter() - started if text else 0.0)
        tokens = chunk["timings"]["prompt_n"] + chunk["timings"]["cache_n"]
        return waited, tokens, {"role": "assistant", "content": text}

    turn([{"role": "user", "content": "Hello"}])  # the first chat also imports Jinja
    colds, warms = [], []
    for seed in range(3):
        words = random.Random(seed).choices(WORDS, k=1460)
        messages = [{"role": "user", "content": "Which of these words is commonest? " + " ".join(words)}]
        cold, tokens, reply = turn(messages)
        colds.append(cold)
        warms.append(
            turn([*messages, reply, {"role": "user", "content": "And which is the rarest of them?"}])[0]
        )
    cold, warm = median(colds), median(warms)
    return [
        check(
            cold >= 10 * warm,
            f"{tokens}-token chat: {cold:.2f} s cold, {warm:.3f} s for the next turn ({cold / warm:.0f}x)",
        )
    ]


def main() -> None:
    parts = {
        "clients": many_clients,
        "kill": killed_worker,
        "cycles": load_cycles,
        "follow-up": follow_up,
        "stalls": stalls,
    }
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a model's folder")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--case", default="", help="only the stalls with this in their name")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--cycles", type=int, default=20)
    args, flags = parser.parse_known_args()
    where = ("--model", args.model.name, "--model-dir", args.model.absolute().parent)
    page = () if "stalls" in (args.only or parts) else ("--nowebui",)
    server = ServerProcess(*where, *page, *flags).__enter__()
    try:
        results = [result for name in args.only or parts for result in parts[name](server, args)]
        results.append(check("Traceback" not in server.log, "no traceback in the log"))
    finally:
        with redirect_stdout(StringIO()):  # closing prints the whole log
            server.close()
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
