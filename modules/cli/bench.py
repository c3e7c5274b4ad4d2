"""`halfbyte bench`: decode and prefill speed."""

import argparse
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import TYPE_CHECKING

from halfbyte.loaders.sources.early_check import refuse_bad_gguf
from halfbyte.modules.cli.flags.loading import MODEL_HELP, add_loading_arguments, load_options
from halfbyte.modules.cli.flags.parser import UsageError, integer
from halfbyte.modules.cli.ranks import run_as_rank
from halfbyte.modules.model.plan import LoadPlan, plan_load

if TYPE_CHECKING:
    from halfbyte.modules.model.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    subject.add_argument("--shape", help="random weights, shaped as llama-7b, gemma3-4b and so on")
    parser.add_argument("--act-order", action="store_true", help="give the shape act-order weights")
    for flag, least, default, meaning in (
        ("--prompt-tokens", 0, 512, "tokens in the timed prompt; 0 skips prefill"),
        ("--new-tokens", 0, 128, "timed decode steps; 0 skips decode"),
        ("--depth", 0, 0, "tokens in each stream before decode is timed"),
        ("--streams", 1, 1, "streams that decode together"),
        ("--repeats", 1, 3, "runs to take the median of"),
    ):
        text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=integer(least), default=default, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.act_order and not args.shape:
        raise UsageError("--act-order goes with --shape; a model's files say whether it has act-order")
    if args.mmproj and args.shape:
        raise UsageError("--shape has no use for --mmproj; drop it")
    if args.tokenizer and args.shape:
        raise UsageError("--shape has no use for --tokenizer; drop it")
    if not args.new_tokens and (args.depth or args.streams > 1 or not args.prompt_tokens):
        raise UsageError("--new-tokens 0 leaves no decode to time")
    given = load_options(args)
    refuse_bad_gguf(given.model, given.model_dirs, given.bits)
    run_as_rank(given, lambda options, _: _report(args, plan_load(options)))


def _report(args: argparse.Namespace, plan: LoadPlan) -> None:
    name, runner = _load(args, plan)
    longest = max(args.prompt_tokens + 1, args.depth + args.new_tokens + 3)
    if longest > runner.limits.max_positions:
        raise UsageError(
            f"the run needs {longest} tokens of context, but there are {runner.limits.max_positions}; "
            "lower --prompt-tokens, --depth or --new-tokens"
        )
    with nullcontext() if args.verbose else _quiet_engine():
        prefill, decode = _measure(runner, args)
    bandwidth = decode and decode / args.streams * runner.weight_bytes
    if args.json:
        result = {
            "model": name,
            "kernels": runner.kernels,
            "weight_bytes": runner.weight_bytes,
            "rank_weight_bytes": _bytes_by_rank(runner),
            "prefill_tokens_per_second": prefill,
            "decode_tokens_per_second": decode,
            "decode_weight_bytes_per_second": bandwidth,
        }
        print(json.dumps(result))
        return
    print(f"{name} on {runner.kernels}")
    if prefill:
        print(f"prefill {prefill:9.1f} tokens/s")
    if decode and bandwidth:
        print(f"decode  {decode:9.1f} tokens/s, reading weights at {bandwidth / 1e9:.1f} GB/s")


def _load(args: argparse.Namespace, plan: LoadPlan) -> tuple[str, "Runner"]:
    from halfbyte.modules.model.load import first_backend, load_model, load_shape

    if not args.shape:
        model = load_model(plan, sequences=args.streams)
        return model.info.name, model.runner
    backend = first_backend(plan.backend)
    return args.shape, load_shape(plan, args.shape, backend, act_order=args.act_order, sequences=args.streams)


def _bytes_by_rank(runner: "Runner") -> list[int]:
    from halfbyte.modules.model.parallel.leader import ParallelRunner

    return runner.rank_bytes if isinstance(runner, ParallelRunner) else [runner.weight_bytes]


@contextmanager
def _quiet_engine() -> Iterator[None]:
    """Leaves out the engine's line for each generation."""
    from halfbyte.modules.engine.core import logger

    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _measure(runner: "Runner", args: argparse.Namespace) -> tuple[float | None, float | None]:
    from halfbyte.modules.engine.speed import Stopwatch

    stopwatch, runs = Stopwatch(runner), range(args.repeats)
    stopwatch.prefill_rate(min(args.prompt_tokens, 64) or 1)  # warms up
    prefill = [stopwatch.prefill_rate(args.prompt_tokens) for _ in runs if args.prompt_tokens]
    decode = [
        stopwatch.decode_rate(args.new_tokens, args.depth, args.streams) for _ in runs if args.new_tokens
    ]
    return median(prefill) if prefill else None, median(decode) if decode else None
