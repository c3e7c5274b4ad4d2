"""Compares the two roundings at load: the default table, and the zero-points that --groupsize asks for.

python -m benchmarks.first_run MODEL --text wikitext2-test.txt [--threads N] [--cpu-time]
The two take turns at loading, prefill and decoding, and each time is a median.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.loaders.rtn import fitting_group_size
from halfbyte.modules.model.lazy_model import CheckpointModel, open_model
from halfbyte.modules.model.load import Model, load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import LoadPlan, plan_load
from halfbyte.modules.quantize.perplexity import compare_models, cut_windows

WINDOW, PROMPT_TOKENS, NEW_TOKENS = 512, 128, 16
ROUNDS_FOR_EACH_LOAD = 7


def bits_a_weight(plan: LoadPlan) -> float:
    """Of the layers' linears, counted from the rounded tensors. A zero-point counts as a code."""
    model = open_model(plan.model, plan.model_dirs)
    spec, weights, bits = model.decoder_spec("this model"), model.weights(), 0
    for index in range(len(spec.layers)):
        for weight in (part.weight for block in weights.layer(index) for part in block.linears.values()):
            bits += 8 * weight.nbytes - (
                0 if weight.zeros is None else weight.zeros.numel() * (8 - weight.bits)
            )
    return bits / spec.layer_parameters


def prefill(model: Model) -> None:
    model.runner.forward(Batch.of([Span(range(PROMPT_TOKENS), 0, range(pages_for(WINDOW)))]))


def decode(model: Model) -> None:
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS):
        model.runner.forward(Batch.of([Span([position], position, range(pages_for(WINDOW)))]))


def in_turns(works: list[Callable[[], object]], rounds: int, clock: Callable[[], float]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, seconds, strict=True):
            started = clock()
            work()
            own.append(clock() - started)
    return list(map(median, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an unquantized model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--bits", type=int, choices=(2, 3, 4), default=4)
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--loads", type=int, default=3, help="of each")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    args = parser.parse_args()

    def plan_for(**weights: int) -> LoadPlan:
        common = {"kernels": "cpu", "threads": args.threads, "context_size": WINDOW}
        return plan_load(LoadOptions(model=args.model, model_dir=Path("models"), **common, **weights))

    load, floats = partial(load_model, max_rows=WINDOW), plan_for()
    exact, lazy = load(floats), open_model(floats.model, floats.model_dirs)
    if not isinstance(lazy, CheckpointModel) or lazy.quantized or not lazy.divisible:
        raise SystemExit(f"{args.model} is not an unquantized model of one of halfbyte's own families")
    group_size = fitting_group_size(linear.in_features for linear in lazy.checkpoint.block_linears())
    plans = [plan_for(bits=args.bits, group_size=group_size), plan_for(bits=args.bits)]
    models = list(map(load, plans))
    clock, rounds = (
        time.process_time if args.cpu_time else time.perf_counter,
        ROUNDS_FOR_EACH_LOAD * args.loads,
    )
    loads = in_turns([partial(load, plan) for plan in plans], args.loads, clock)
    prefills = in_turns([partial(prefill, model) for model in models], rounds, clock)
    decodes = in_turns([partial(decode, model) for model in models], rounds, clock)
    windows = cut_windows(exact.tokenizer, args.text.read_text(encoding="utf-8"), WINDOW, args.windows)

    print(f"{exact.info.name}, kernels {exact.info.kernels}\n")
    print("| Rounding | Bits a weight | Ratio | KL | Load, s | Decode, tokens/s | Prefill, tokens/s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for index, name in enumerate([f"`--groupsize {group_size}`", "Default"]):
        scores = compare_models(models[index].runner, exact.runner, windows)
        print(
            f"| {name} | {bits_a_weight(plans[index]):.2f} | {scores.perplexity_ratio:.3f} "
            f"| {scores.kl_divergence:.3f} | {loads[index]:.1f} | {NEW_TOKENS / decodes[index]:.1f} "
            f"| {PROMPT_TOKENS / prefills[index]:.0f} |"
        )
    print(
        f"\nThe default loads in {loads[1] - loads[0]:+.1f} s; a decoded token takes "
        f"{decodes[1] / decodes[0] - 1:+.1%}, and a prompt {prefills[1] / prefills[0] - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
