"""Sends the same requests to halfbyte and llama-server, on one GGUF, and prints where the replies differ."""

import argparse
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from benchmarks.serving import server

Body = dict[str, Any]

CONTEXT = 2048
LOGPROB_TOLERANCE = 0.1
OWN_FIELDS = ("timings", "generation_settings", "id_slot", "model", "message")  # these are not compared
TEXT = "H\u00e9llo \U0001f30a <|endoftext|> x\r\n"
GREEDY: Body = {"temperature": 0, "n_predict": 8, "return_tokens": True}
COUNTING = {"prompt": "One, two, three, four,"}
CODE = {"input_prefix": "def add(a, b):\n    ", "input_suffix": "\n\nprint(add(1, 2))\n"}
BLOCK: Body = {"prompt": "def add(a, b):\n    total = a + b\n    return", "n_predict": 24}


CASES: dict[str, list[Body]] = {
    "tokenize": [
        {},
        {"content": ["a", 5, "b"]},
        *({"content": TEXT, name: True} for name in ("add_special", "with_pieces", "parse_special")),
        {"content": TEXT, "parse_special": False},
    ],
    "detokenize": [{}, {"tokens": [0, 1, 500, 2, 9000]}],
    "completion": [
        GREEDY | COUNTING | more
        for more in (
            {},
            {"stream": True},
            {"stop": [" six"]},
            {"n_probs": 2, "n_predict": 2},
            {"n_probs": 2, "n_predict": 2, "post_sampling_probs": True, "stream": True},
            {"n_cmpl": 2},
            {"prompt": ["One,", 827, ","]},
            {"prompt": ["One, two,", "A, B, C,"]},
            {"prompt": {"prompt_string": "One, two,"}},
            {"prompt": []},
            {"prompt": [10**6]},
            {"prompt": [500] * (CONTEXT + 1)},
            {"grammar": "root ::= [a-z ]{99}"},
            {"json_schema": {}},
            {"logit_bias": [[" five", False]]},
            {"repeat_penalty": 1.5},
            {"ignore_eos": True},
            {"response_fields": ["content", "generation_settings/n_predict", "nothing"]},
            BLOCK | {"n_indent": 4},
            BLOCK | {"t_max_predict_ms": 1},
        )
    ],
    "infill": [
        GREEDY | CODE | more
        for more in (
            {},
            {"prompt": "return"},
            {"input_extra": [{"filename": "sub.py", "text": "def sub(a, b):\n    return a - b\n"}]},
        )
    ],
}


@contextmanager
def llama_server(program: Path, model: Path, threads: int, *more: object) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "-t", threads, "-c", CONTEXT, "-np", 2, "-kvu"]
    command = list(map(str, [program, "-m", model, "--offline", "-b", 512, *flags, *more]))
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    if client.get("/health").is_success:
                        yield client
                        return
                time.sleep(0.2)
            raise SystemExit(f"llama-server did not start: {' '.join(command)}")
        finally:
            process.terminate()


def ask(client: httpx.Client, route: str, body: Body) -> Any:
    reply = client.post(client.base_url.copy_with(path=f"/{route}"), json=body)
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return reply.json()
    return [json.loads(line[5:]) for line in reply.text.split("\n") if line.startswith("data:")]


def differences(ours: Any, theirs: Any, path: str = "") -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in (key for key in ours | theirs if key not in OWN_FIELDS):
            yield from differences(ours.get(key), theirs.get(key), f"{path}/{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(one, other, f"{path}/{index}")
    elif ours != theirs:
        are_numbers = isinstance(ours, float) and isinstance(theirs, float)
        if not (are_numbers and abs(ours - theirs) <= LOGPROB_TOLERANCE):
            yield f"{path}: halfbyte {ours!r:.300}, llama-server {theirs!r:.300}"


def compare(ours: httpx.Client, theirs: httpx.Client, route: str, body: Body) -> list[str]:
    """The two lay out an infill differently. That is printed, and llama-server then continues our layout."""
    reply, expected = ask(ours, route, body), ask(theirs, route, body)
    if route == "infill" and "prompt" in reply:
        print(f"halfbyte reads     {reply['prompt']!r}\nllama-server reads {expected.get('prompt')!r}")
        expected = ask(theirs, "completion", body | {"prompt": reply["prompt"]})
    return list(differences(reply, expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="llama-server")
    parser.add_argument("model", type=Path, help="a GGUF")
    parser.add_argument("--routes", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    with (
        server(args.model, args.threads, "--ctx-size", str(CONTEXT), "--nowebui") as (ours, _),
        llama_server(args.program, args.model, args.threads) as theirs,
    ):
        for route in args.routes:
            same = 0
            for body in CASES[route]:
                if found := compare(ours, theirs, route, body):
                    print(f"/{route} {json.dumps(body):.300}", *found, sep="\n    ")
                same += not found
            print(f"/{route}: {same} of {len(CASES[route])} replies are the same", flush=True)


if __name__ == "__main__":
    main()
