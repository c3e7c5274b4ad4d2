"""`halfbyte perplexity`: how well a model predicts a text."""

import argparse
import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from halfbyte.loaders.sources.early_check import refuse_bad_gguf
from halfbyte.modules.cli.flags.loading import MODEL_HELP, add_loading_arguments, load_options
from halfbyte.modules.cli.flags.parser import UsageError, integer
from halfbyte.modules.cli.text_files import read_text
from halfbyte.modules.model.plan import plan_load

logger = logging.getLogger(__name__)

STEP_ROWS = 512  # on any backend, since each may need a whole row of logits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="the text to predict")
    parser.add_argument(
        "--window", type=integer(4), default=512, metavar="N", help="tokens in a window (default: 512)"
    )
    parser.add_argument(
        "--windows", type=integer(1), default=24, metavar="N", help="windows to score (default: 24)"
    )
    parser.add_argument(
        "--against",
        metavar="MODEL",
        help="also compare predictions with this model, usually the unquantized one, loaded as it is stored",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    text, options = read_text(args.text), load_options(args)
    refuse_bad_gguf(options.model, options.model_dirs, options.bits)
    refuse_bad_gguf(args.against, options.model_dirs)

    from rich.console import Console
    from rich.progress import track

    from halfbyte.modules.model.load import load_model
    from halfbyte.modules.quantize.perplexity import (
        Comparison,
        compare_models,
        cut_windows,
        measure_perplexity,
    )

    model, against = load_model(plan_load(options), max_rows=STEP_ROWS), None
    if args.against is not None:
        against = load_model(
            plan_load(replace(options.for_model(args.against), bits=None, group_size=None, kv_bits=None)),
            max_rows=STEP_ROWS,
        )
        if against.tokenizer.backend.get_vocab() != model.tokenizer.backend.get_vocab():
            raise UsageError(
                f"{model.info.name} and {against.info.name} have different tokenizers, "
                "so their predictions cannot be compared; drop --against"
            )
    context_size = min(loaded.info.context_size for loaded in (model, against) if loaded)
    if args.window > context_size:
        raise UsageError(f"--window {args.window} is longer than the context, {context_size} tokens")
    windows = cut_windows(model.tokenizer, text, args.window, args.windows)
    if len(windows) < args.windows:
        logger.warning("The text fills only %d of the %d windows", len(windows), args.windows)
    console = Console(stderr=True)
    shown = track(windows, "Scoring", console=console, transient=True, disable=not console.is_terminal)
    result = (
        compare_models(model.runner, against.runner, shown)
        if against
        else measure_perplexity(model.runner, shown)
    )
    if args.json:
        names = {"model": model.info.name} | ({"against": against.info.name} if against else {})
        print(json.dumps({**asdict(result), **names, "kernels": model.info.kernels}))
        return
    print(f"Perplexity {result.perplexity:.3f} ({result.scored_tokens} tokens in {result.windows} windows)")
    if against and isinstance(result, Comparison):
        print(
            f"Against {against.info.name} ({result.against_perplexity:.3f}): "
            f"ratio {result.perplexity_ratio:.3f}, KL divergence {result.kl_divergence:.4f}, "
            f"top-token agreement {result.top_token_agreement:.1%}"
        )
