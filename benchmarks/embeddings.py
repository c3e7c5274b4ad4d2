"""Embeds passages of mixed length with halfbyte, sentence-transformers and llama.cpp, in alternating rounds.

halfbyte is timed through HTTP with its defaults. Each peer is timed as a library, with the fastest of several
settings. It needs `pip install sentence-transformers`.
"""

import argparse
import base64
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.gguf_files import gguf_file
from benchmarks.peer import build_programs, compile_against, fetch_source
from benchmarks.programs import CACHE, CHECKOUT, output_of
from benchmarks.serving import server
from halfbyte.loaders.sources.locate import find_model

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
WORDS = (8, 180)  # a passage's fewest and most
TRIAL_PASSAGES = 64  # on which a peer's settings are chosen


class Pass(NamedTuple):
    seconds: float
    cpu_seconds: float
    vectors: np.ndarray


Embedder = Callable[[list[str]], Pass]


def passages(text: Path, count: int) -> list[str]:
    words, draw = text.read_text().split(), random.Random(0)
    starts = [draw.randrange(len(words) - WORDS[1]) for _ in range(count)]
    return [" ".join(words[start : start + draw.randint(*WORDS)]) for start in starts]


def timed(work: Callable[[], np.ndarray], cpu_clock: Callable[[], float] = time.process_time) -> Pass:
    cpu_started, started = cpu_clock(), time.perf_counter()
    vectors = work()
    return Pass(time.perf_counter() - started, cpu_clock() - cpu_started, vectors)


@contextmanager
def halfbyte(folder: Path, threads: int) -> Iterator[Embedder]:
    with server(folder, threads, "--kernels", "cpu", "--nowebui", rounded=False) as (client, process):

        def embed(texts: list[str]) -> np.ndarray:
            reply = client.post("embeddings", json={"input": texts, "encoding_format": "base64"})
            items = reply.raise_for_status().json()["data"]
            return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])

        def cpu_clock() -> float:
            return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(True)))

        yield lambda texts: timed(partial(embed, texts), cpu_clock)


def sentence_transformers(folder: Path) -> dict[str, Embedder]:
    def embed(model: SentenceTransformer, batch_size: int, texts: list[str]) -> Pass:
        model.encode(texts[:8], batch_size=batch_size)
        return timed(lambda: model.encode(texts, batch_size=batch_size))

    # Without instructions for it, bfloat16 is many times slower.
    types = ["float32", "bfloat16"] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ["float32"]
    models = {
        kind: SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": kind}) for kind in types
    }
    return {
        f"{kind}, batches of {size}": partial(embed, models[kind], size)
        for kind, size in itertools.product(types, (1, 4, 8, 32))
    }


def llama_cpp(folder: Path, max_tokens: int, threads: int, source: Path, cache: Path) -> dict[str, Embedder]:
    binaries, program = build_programs(source, "native").resolve(), cache / "llama_embed"
    compile_against(binaries, Path(__file__).with_name("llama_embed.cpp"), program)

    def embed(kind: str, batch_tokens: int, flash: str, texts: list[str]) -> Pass:
        gguf = gguf_file(folder, kind, source, binaries, cache)
        with TemporaryDirectory() as scratch:
            lines, vectors = Path(scratch, "texts"), Path(scratch, "vectors")
            lines.write_text("\n".join(texts))
            seconds, cpu = output_of(
                program, gguf, lines, vectors, threads, max_tokens, batch_tokens, flash
            ).split()
            return Pass(float(seconds), float(cpu), np.fromfile(vectors, np.float32).reshape(len(texts), -1))

    return {
        f"{kind}, batches of {tokens or 'one text'}, flash attention {flash}": partial(
            embed, kind, tokens, flash
        )
        for kind, tokens, flash in itertools.product(("F32", "F16", "Q8_0"), (0, 512), ("on", "off"))
    }


def fastest(settings: Mapping[str, Embedder], texts: list[str], clock: str) -> tuple[str, Embedder]:
    """The two that lead on a few passages meet again on all of them."""
    names = list(settings)
    for some, kept in ((texts[:TRIAL_PASSAGES], 2), (texts, 1)):
        seconds = {name: getattr(settings[name](some), clock) for name in names}
        names = sorted(names, key=seconds.__getitem__)[:kept]
        for name, taken in seconds.items():
            print(f"{len(some) / taken:7.1f} passages/s: {name}", file=sys.stderr)
    return names[0], settings[names[0]]


def lowest_cosine(vectors: np.ndarray, exact: np.ndarray) -> float:
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(exact, axis=1)
    return float(((vectors * exact).sum(1) / lengths).min())


def compare(folder: Path, texts: list[str], args: argparse.Namespace) -> None:
    reference = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    exact, source = reference.encode(texts, batch_size=8), args.llama_cpp or fetch_source(args.cache)
    peers = {
        "sentence-transformers": sentence_transformers(folder),
        "llama.cpp": llama_cpp(folder, reference.max_seq_length, args.threads, source, args.cache),
    }
    sides = {name: fastest(settings, texts, args.clock) for name, settings in peers.items()}
    with halfbyte(folder, args.threads) as ours:
        ours(texts[:8])
        sides["halfbyte"] = "defaults, through HTTP", ours
        rounds = [{name: embed(texts) for name, (_, embed) in sides.items()} for _ in range(args.rounds)]
    for name, (settings, _) in sides.items():
        seconds = [getattr(passes[name], args.clock) for passes in rounds]
        ratios = [
            taken / getattr(one["halfbyte"], args.clock) for taken, one in zip(seconds, rounds, strict=True)
        ]
        cosine = lowest_cosine(rounds[0][name].vectors, exact)
        cells = f"{len(texts) / median(seconds):.1f} | {median(ratios):.2f}x | {cosine:.6f}"
        print(f"| {folder.name} | {name} | {settings} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose to cut passages from, such as WikiText-2")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--passages", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--clock",
        choices=("seconds", "cpu_seconds"),
        default="seconds",
        help="on a busy machine, take cpu_seconds with one thread",
    )
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; by default it is fetched")
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--cache", type=Path, default=CACHE)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    texts = passages(args.text, args.passages)
    print(
        "| Model | Program | Settings | Passages/s | halfbyte's lead | Lowest cosine |\n" + "|---" * 6 + "|"
    )
    for name in args.models:
        compare(find_model(name, args.model_dir), texts, args)


if __name__ == "__main__":
    main()
