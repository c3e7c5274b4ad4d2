"""Times the first token of a long prompt without the prompt cache, and with it after a restart."""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.serving import server
from halfbyte.kernels.batch import PAGE_TOKENS

PROMPT_TOKENS = 8000
REPLY_TOKENS = 16
CACHE_GIB = 16


class FirstToken(NamedTuple):
    """Seconds from sending the request to the first token. The files may be in the system's memory."""

    without_cache: float
    after_restart: float
    while_saving: float  # the first time, with the cache on


class Reply(NamedTuple):
    seconds: float
    text: str
    cached_tokens: int


def first_token_seconds(gguf: Path, threads: int, prompt_tokens: int = PROMPT_TOKENS) -> FirstToken:
    """Starts three servers in turn. Exits if the texts differ, or the last one has not reused the prompt."""
    prompt = random.Random(0).choices(range(100, 20000), k=prompt_tokens)
    with tempfile.TemporaryDirectory(prefix="halfbyte-") as folder:
        plain, saving, restored = (
            _ask(gguf, threads, prompt, folder, gib) for gib in (0, CACHE_GIB, CACHE_GIB)
        )
    if not plain.text == saving.text == restored.text:
        raise SystemExit(f"the texts differ: {plain.text!r}, {saving.text!r} and {restored.text!r}")
    if restored.cached_tokens < prompt_tokens - 2 * PAGE_TOKENS:
        raise SystemExit(f"only {restored.cached_tokens} of {prompt_tokens} tokens were restored")
    return FirstToken(plain.seconds, restored.seconds, saving.seconds)


def _ask(gguf: Path, threads: int, prompt: list[int], folder: str, cache_gib: int) -> Reply:
    """The time is that of a reply of one token, so it does not depend on when a token has text."""
    flags = ["--nowebui", "--user-data-dir", folder, "--prompt-cache", str(cache_gib)]
    flags += ["--ctx-size", str(len(prompt) + REPLY_TOKENS)]
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True}
    with server(gguf, threads, *flags) as (client, _):
        client.post("completions", json={"prompt": "Hello", "max_tokens": 1}).raise_for_status()
        began = time.perf_counter()
        first = client.post("completions", json=body | {"max_tokens": 1}).raise_for_status().json()
        seconds = time.perf_counter() - began
        whole = client.post("completions", json=body | {"max_tokens": REPLY_TOKENS}).raise_for_status().json()
    return Reply(
        seconds, whole["choices"][0]["text"], first["usage"]["prompt_tokens_details"]["cached_tokens"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rounds = [first_token_seconds(args.gguf, args.threads, args.prompt_tokens) for _ in range(args.rounds)]
    times = FirstToken(*map(median, zip(*rounds, strict=True)))
    print(f"Without the cache     {times.without_cache:7.3f} s")
    print(f"While it is written   {times.while_saving:7.3f} s")
    print(f"After a restart       {times.after_restart:7.3f} s")
    print(f"That is {times.without_cache / times.after_restart:.1f} times sooner")


if __name__ == "__main__":
    main()
