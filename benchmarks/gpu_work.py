"""The parts of gpu_check.sh that use the card. Each prints one line of JSON."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.gpu_attention import time_attention
from benchmarks.gpu_products import target, time_products
from benchmarks.gpu_tables import MixedWeights, time_tables, weight_on
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Gpu, Work, load_cupy, open_gpu
from halfbyte.kernels.cuda.variants import OLDEST_CAPABILITY
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.random_weights import shape_spec
from halfbyte.modules.engine.request import Sampling
from halfbyte.modules.engine.speed import Stopwatch
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.load import load_shape
from halfbyte.modules.model.memory import ENGINE_OUTPUTS
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from halfbyte.modules.model.runner import Runner

MOST_DECODE_ERROR = 0.05  # far above float16's rounding over 32 layers, and far below any wrong sum
SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=0)  # llama.cpp's defaults


def check(gpu: Gpu) -> dict[str, Any]:
    """The self-check that loading runs."""
    results = CudaBackend(gpu).check()
    return {
        "passed": all(result.passed for result in results),
        "card": asdict(gpu.card),
        "torch": torch.__version__,
        "cupy": load_cupy().__version__,
        "checks": [asdict(result) for result in results],
    }


def small(gpu: Gpu) -> dict[str, Any]:
    """Every kernel on small inputs, the plain ones too. No graphs, so that each launch is checked alone."""

    def run_now(work: Work) -> Work:
        def on_the_card() -> None:
            with gpu.active():
                work()

        on_the_card()
        return on_the_card

    gpu.record = run_now  # type: ignore[method-assign]
    results = CudaBackend(gpu).check()
    gpu.card = replace(gpu.card, capability=OLDEST_CAPABILITY)
    failures = [asdict(result) for result in results + CudaBackend(gpu).check() if not result.passed]
    return {"passed": not failures, "failures": failures}


def decode(gpu: Gpu) -> dict[str, Any]:
    """Whole engine steps, sampling included, in tokens a second."""
    real = gpu.device.type == "cuda"
    shapes, tokens = (("llama-7b", "opt-6.7b"), 128) if real else (("llama-tiny", "opt-tiny"), 2)
    rates, errors = {}, {}
    for shape in shapes:
        plan = plan_load(LoadOptions(model=shape, model_dir=Path()))
        runner = load_shape(plan, shape, CudaBackend(gpu), act_order=False, sequences=4)
        errors[shape] = max(_decode_error(runner, streams) for streams in (1, 32 if real else 3))
        rates[shape] = _decode_rates(runner, tokens)
        del runner
    llama, opt = rates.values()
    targets = [
        target(gpu, f"{shapes[0]} decode, tokens/s", llama["decode"], 450),
        target(gpu, f"{shapes[0]} decode of 32 streams, tokens/s", llama["decode of 32 streams"], 4000),
        target(gpu, f"{shapes[1]} decode over {shapes[0]}'s", opt["decode"] / llama["decode"], 0.85),
    ]
    passed = all(error < MOST_DECODE_ERROR for error in errors.values())
    return {"passed": passed, "errors": errors, "tokens_per_second": rates, "targets": targets}


def tables(gpu: Gpu) -> dict[str, Any]:
    """Weights with a table: large linears, then whole engine steps of a model like Q4_K_M."""
    real, products = gpu.device.type == "cuda", time_tables(gpu)
    spec = shape_spec("llama-7b" if real else "llama-tiny")
    weights = MixedWeights(spec, cache(partial(weight_on, gpu)))
    limits = Limits(2048, 2048, 256, ENGINE_OUTPUTS)
    runner = DeviceRunner(DecoderGraph(spec), weights, CudaBackend(gpu), limits)
    error = max(_decode_error(runner, streams) for streams in (1, 32 if real else 3))
    return {
        "passed": products["passed"] and error < MOST_DECODE_ERROR,
        "timings": products["timings"],
        "decode_error": error,
        "tokens_per_second": _decode_rates(runner, 128 if real else 2),
    }


def _decode_error(runner: Runner, streams: int) -> float:
    """How far a fused decode step is from the same tokens as prompts; 1 if its replays differ."""

    def logits(start: int, end: int) -> torch.Tensor:
        spans = [Span(range(own + start, own + end), start, [own]) for own in range(streams)]
        return runner.forward(Batch.of(spans)).clone()

    expected = logits(0, 20)
    first, *replays = (logits(19, 20) for _ in range(4))
    if not (expected.isfinite().all() and all(torch.equal(first, one) for one in replays)):
        return 1.0
    return float((first - expected).abs().max() / expected.abs().max())


def _decode_rates(runner: Runner, tokens: int) -> dict[str, float]:
    stopwatch, greedy = Stopwatch(runner, SAMPLING), Stopwatch(runner)

    def rate(measure: Callable[..., float], *arguments: int) -> float:
        return median([measure(*arguments) for _ in range(4)][1:])  # the first run records graphs

    return {
        "decode": rate(stopwatch.decode_rate, tokens, 0, 1),
        f"decode after {14 * tokens} tokens": rate(stopwatch.decode_rate, tokens, 14 * tokens, 1),
        "greedy decode": rate(greedy.decode_rate, tokens, 0, 1),
        "decode of 32 streams": rate(stopwatch.decode_rate, tokens // 2, 0, 32),
        f"prefill of {4 * tokens} tokens": rate(stopwatch.prefill_rate, 4 * tokens),
    }


def main() -> int:
    parts = {
        "check": check,
        "small": small,
        "products": time_products,
        "decode": decode,
        "tables": tables,
        "attention": time_attention,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", default="cuda", help="a CUDA device, or `emulator`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.device == "emulator":
            from tests.kernels.cuda.emulator import Compiler, EmulatedGpu

            gpu = EmulatedGpu(Compiler(Path(folder)))
        else:
            gpu = open_gpu(args.device)
        result = parts[args.part](gpu)
    print(json.dumps(result))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except HalfbyteError as error:
        sys.exit(str(error))
