"""Measures halfbyte's quantizations beside llama-quantize's, and prints the tables of docs/quantize.md.

All of it takes hours. Every step is kept in --work and is not done twice. To merge runs, copy the small files
of one's results/ into the other's, or name that folder with --results.
"""

import argparse
import os
from pathlib import Path

from benchmarks.peer import build_programs, fetch_source
from benchmarks.programs import CACHE, CHECKOUT, GRANITE_MOE, SMOL_135M, SMOL_360M
from benchmarks.quality.chart import size_chart
from benchmarks.quality.ggufs import BY_SIZE, Comparison
from benchmarks.quality.gptq import METHODS, GptqRuns
from benchmarks.quality.llama_cpp import PROGRAMS, LlamaCpp
from benchmarks.quality.report import by_model, gguf_table, gptq_table, read_results
from benchmarks.quality.texts import CHAT_WINDOWS, WINDOW, make_texts
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.locate import find_model
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.cli.flags.parser import integer

MODELS = {
    "135m": SMOL_135M,
    "360m": SMOL_360M,
    "pythia": "EleutherAI/pythia-160m",
    "granite": GRANITE_MOE,
    "gpt2": "openai-community/gpt2",
}
TYPES = ("Q4_K_M", "IQ4_XS", "Q4_0", "Q3_K_M", BY_SIZE)
OTHER_TYPES = ("Q2_K", "IQ4_NL", "Q5_K_M", "Q6_K", "Q8_0")
SIDES, PARTS = ("peer", "ours"), ("gguf", "gptq")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--validation", type=Path, metavar="FILE", help="WikiText-2's validation text, for calibration")
    add("--test", type=Path, metavar="FILE", help="WikiText-2's test text")
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, it only reports")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS)[:4], help="for the gguf part")
    add("--types", nargs="+", choices=TYPES + OTHER_TYPES, default=TYPES, help="for the gguf part")
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="the gptq part has only ours")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="for the gptq part")
    add("--again", action="store_true", help="first forget our side of what is chosen")
    add("--windows", type=integer(2), default=32, help=f"of {WINDOW} tokens, to calibrate the GGUFs")
    add("--test-windows", type=int, choices=range(2, CHAT_WINDOWS + 1), default=CHAT_WINDOWS)
    add("--threads", type=integer(1), default=os.cpu_count() or 1)
    add("--model-dir", type=Path, default=CHECKOUT / "models")
    add("--work", type=Path, default=CACHE / "quality", metavar="DIR")
    add(
        "--results",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="other runs' results, to report too",
    )
    add("--chart", type=Path, metavar="FILE", help="the SVG to write (default: quality.svg in --work)")
    args = parser.parse_args()
    if args.parts and not all(path and path.is_file() for path in (args.validation, args.test)):
        parser.error("--validation and --test must name WikiText-2's two text files")
    if missing := [folder for folder in args.results if not folder.is_dir()]:
        parser.error(f"--results: {missing[0]} is not a folder")
    if args.again and not (args.parts and "ours" in args.sides):
        parser.error("--again redoes our side, of which nothing is chosen")
    return args


def measure_ggufs(args: argparse.Namespace) -> None:
    source = fetch_source(CACHE)
    llama_cpp = LlamaCpp(source, build_programs(source, "native", PROGRAMS), args.threads)
    wikitext = [path.read_text("utf-8") for path in (args.validation, args.test)]
    comparisons = []
    for name in map(MODELS.get, args.models):
        model = find_model(name, args.model_dir)
        texts = make_texts(load_tokenizer(model), *wikitext, source, args.windows, args.test_windows)
        comparisons.append(Comparison(Path(name).name, model, texts, llama_cpp, args.work))
    for comparison in comparisons if args.again else ():
        for file_type in args.types:
            comparison.forget_ours(file_type)
    for comparison in comparisons:
        for side in args.sides:
            for file_type in args.types:
                if (side, file_type) != ("peer", BY_SIZE):
                    comparison.measure(side, file_type)


def measure_gptq(args: argparse.Namespace) -> None:
    model = find_model(SMOL_135M, args.model_dir)
    runs = GptqRuns(Path(SMOL_135M).name, model, args.validation, args.test, args.threads, args.work)
    for method in args.methods if args.again else ():
        runs.forget(method)
    for method in args.methods:
        runs.measure(method)


def main() -> None:
    args = parse_arguments()
    try:
        if "gguf" in args.parts:
            measure_ggufs(args)
        if "gptq" in args.parts and "ours" in args.sides:
            measure_gptq(args)
    except HalfbyteError as error:
        raise SystemExit(str(error)) from None
    results = read_results([*args.results, args.work / "results"])
    if not results:
        raise SystemExit(f"{args.work / 'results'} holds no results")
    print("\n\n".join(filter(None, (gguf_table(results), gptq_table(results)))))
    if models := by_model(results):
        chart = args.chart or args.work / "quality.svg"
        chart.parent.mkdir(parents=True, exist_ok=True)
        chart.write_text(size_chart(models))


if __name__ == "__main__":
    main()
