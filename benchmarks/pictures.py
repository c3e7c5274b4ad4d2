"""Times SmolVLM from a picture to the first token, in halfbyte and llama-server on the same GGUFs."""

import argparse
import base64
import io
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil
from PIL import Image, ImageDraw

from benchmarks.llama_server import llama_server
from benchmarks.peer import build_server, fetch_source
from benchmarks.programs import CACHE, CHECKOUT, output_of
from benchmarks.serving import server
from halfbyte.loaders.sources.locate import find_model

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCREEN = 1280, 720  # 12 tiles and the thumbnail
STRIP = 1280, 300  # 4 and the thumbnail, to warm up and to choose llama.cpp's attention
TOWER_TYPES = ("f16", "q8_0")
TILE_TOKENS = 64


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # of every server, of which one works at a time
    prompt_tokens: int


def converted(folder: Path, source: Path, path: Path, *flags: str) -> Path:
    if not path.exists():
        partial = path.with_suffix(".partial")
        output_of(sys.executable, source / "convert_hf_to_gguf.py", folder, "--outfile", partial, *flags)
        partial.rename(path)
    return path


def question(size: tuple[int, int], number: int) -> list[dict[str, Any]]:
    """About a picture that no other number gives, so that no cache has it."""
    image, file = Image.new("RGB", size, (255, 255 - number, 230)), io.BytesIO()
    ImageDraw.Draw(image).text((80, 80), f"Invoice {4100 + number}", fill="navy", font_size=96)
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What does it say?"}]
    return [{"role": "user", "content": parts}]


def cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def first_token(client: httpx.Client, messages: list[dict[str, Any]]) -> Timing:
    url, body = (
        client.base_url.copy_with(path="/v1/chat/completions"),
        {"messages": messages, "max_tokens": 1},
    )
    cpu, started = cpu_seconds(), time.perf_counter()
    reply = client.post(url, json=body).raise_for_status().json()
    return Timing(time.perf_counter() - started, cpu_seconds() - cpu, reply["usage"]["prompt_tokens"])


def race(program: Path, model: Path, mmproj: Path, threads: int, rounds: int) -> str:
    """A row of the table."""
    numbers = count()
    with ExitStack() as stack:
        ours, _ = stack.enter_context(server(model, threads, "--mmproj", str(mmproj), "--nowebui"))
        peers = {
            flash: stack.enter_context(
                llama_server(program, model, threads, "--mmproj", mmproj, "-fa", flash)
            )
            for flash in ("on", "off")
        }
        first_token(ours, strip := question(STRIP, next(numbers)))
        flash = min(peers, key=lambda setting: first_token(peers[setting], strip).seconds)
        pairs = []
        for _ in range(rounds):
            messages = question(SCREEN, next(numbers))
            pairs.append((first_token(ours, messages), first_token(peers[flash], messages)))
        turn = [
            {"role": "assistant", "content": "An invoice."},
            {"role": "user", "content": "In what colour?"},
        ]
        again = first_token(ours, messages + turn)
    own, peer = (Timing(*map(median, zip(*side, strict=True))) for side in zip(*pairs, strict=True))
    if abs(own.prompt_tokens - peer.prompt_tokens) >= TILE_TOKENS // 2:
        raise SystemExit(f"the tilings differ: {own.prompt_tokens} tokens against {peer.prompt_tokens}")
    ratio = median(theirs.seconds / mine.seconds for mine, theirs in pairs)
    return (
        f"{own.prompt_tokens:.0f} and {peer.prompt_tokens:.0f} | {own.seconds:.1f} s | "
        f"{peer.seconds:.1f} s with `-fa {flash}` | **{ratio:.2f}x** | "
        f"{peer.cpu_seconds / own.cpu_seconds:.2f}x | {again.seconds:.2f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_VLM, help="its name or its folder")
    parser.add_argument("--towers", nargs="+", choices=TOWER_TYPES, default=TOWER_TYPES)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; by default it is fetched")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--cache", type=Path, default=CACHE)
    args = parser.parse_args()
    folder, source = find_model(args.model, args.model_dir), args.llama_cpp or fetch_source(args.cache)
    program, files = build_server(source), args.cache / folder.name
    files.mkdir(parents=True, exist_ok=True)
    model = converted(folder, source, files / "model-q8_0.gguf", "--outtype", "q8_0")
    print("| Tower | Prompt tokens | halfbyte | llama.cpp | Ratio | In CPU time | A second question |")
    print("|---" * 7 + "|")
    for kind in args.towers:
        mmproj = converted(folder, source, files / f"mmproj-{kind}.gguf", "--mmproj", "--outtype", kind)
        print(f"| {kind.upper()} | {race(program, model, mmproj, args.threads, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
