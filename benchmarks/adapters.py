"""Times decode with rank-16 adapters on every linear of the layers, and on the base alone, in turn."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from benchmarks.programs import CHECKOUT, SMOL_360M
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.loaders.sources.locate import find_model
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load

RANK, DEPTH = 16, 16
WORK = {"One stream, one adapter": (1, 1, 0.85), "8 streams over 4 adapters": (8, 4, 0.75)}


def write_adapter(folder: Path, base: Path) -> LocalAdapter:
    """A PEFT folder in float32, with random weights on the modules that peft calls all-linear."""
    tensors = {}
    for linear in open_checkpoint(base).block_linears():
        module = f"base_model.model.{linear.name}"
        tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, linear.in_features) / 100
        tensors[f"{module}.lora_B.weight"] = torch.randn(linear.out_features, RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 32})
    )
    return LocalAdapter(folder.name, folder)


def decode_rate(engine: Engine, adapters: Sequence[LocalAdapter | None], tokens: int) -> float:
    """New tokens a second over all streams, in whole engine steps. Each stream has a prompt of its own."""
    chance = random.Random(0)
    for stream, adapter in enumerate(adapters):
        prompt = tuple(chance.choices(range(1000), k=DEPTH))
        engine.submit(stream, Request(prompt, sampling=Sampling(temperature=0), adapter=adapter))
    while engine.decoding < len(adapters):
        engine.step()
    started = time.perf_counter()
    for _ in range(tokens):
        engine.step()
    seconds = time.perf_counter() - started
    if engine.decoding < len(adapters):
        raise SystemExit("A stream ended early")
    for stream in range(len(adapters)):
        engine.cancel(stream)
    return len(adapters) * tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_360M)
    parser.add_argument("--gptq-bits", type=int, default=4)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    args = parser.parse_args()
    options = LoadOptions(
        model=args.model, model_dir=args.model_dir, bits=args.gptq_bits, threads=args.threads
    )
    model = load_model(plan_load(options), sequences=8)
    torch.set_num_threads(1)  # as in the server
    torch.manual_seed(0)
    engine = Engine(model.runner, reuse_prefixes=False, adapters=model.adapters)
    print(f"{model.info.name}: {model.info.summary}, {model.info.kernels}\n")
    print("| Work | Base, tokens/s | With adapters | Share | Range | Target |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        base = find_model(args.model, args.model_dir)
        adapters = [write_adapter(Path(scratch, f"adapter-{index}"), base) for index in range(4)]
        for name, (streams, count, target) in WORK.items():
            sides = [None] * streams, [adapters[stream % count] for stream in range(streams)]
            rounds = [[decode_rate(engine, side, args.tokens) for side in sides] for _ in range(args.rounds)]
            plain, adapted = map(median, zip(*rounds, strict=True))
            shares = [second / first for first, second in rounds]
            figures = (
                f"{plain:.1f} | {adapted:.1f} | {median(shares):.0%} | {min(shares):.0%} to {max(shares):.0%}"
            )
            print(f"| {name} | {figures} | {target:.0%} |", flush=True)


if __name__ == "__main__":
    main()
