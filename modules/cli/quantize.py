"""`halfbyte quantize`: a float model to a GGUF, or to a GPTQ or Marlin folder."""

import argparse
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.early_check import refuse_bad_gguf
from halfbyte.loaders.sources.local.model import as_file_name
from halfbyte.modules.cli.flags.loading import MODEL_HELP, add_model_dir_argument, model_dirs
from halfbyte.modules.cli.flags.parser import UsageError, integer
from halfbyte.modules.cli.text_files import read_text
from halfbyte.modules.convert.gguf.mixes import FILE_TYPES
from halfbyte.modules.quantize.settings import Scheme

if TYPE_CHECKING:
    from halfbyte.loaders.checkpoints.native import NativeCheckpoint
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
    from halfbyte.modules.quantize.targets import Target

logger = logging.getLogger(__name__)

CORPORA = ("wikitext2", "c4")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
GROUP_SIZES = (-1, 16, 32, 64, 128, 256, 512, 1024)
WINDOW = 512
BITS, FILE_TYPE = 4, "Q4_K_M"
GPTQ_FLAGS = {
    "gptq_bits": "--gptq-bits",
    "groupsize": "--groupsize",
    "sym": "--sym or --no-sym",
    "act_order": "--act-order or --no-act-order",
    "static_groups": "--static-groups",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"an unquantized model: {MODEL_HELP}")
    add("--out", type=Path, required=True, metavar="PATH", help="the folder or the .gguf file to make")
    add("--force", action="store_true", help="replace it if it exists")
    add(
        "--format",
        choices=("gptq", "marlin", "gguf"),
        help="marlin implies --static-groups "
        "(default: gguf with --type, --target-bits or a .gguf file, and otherwise gptq)",
    )
    add_model_dir_argument(parser)
    add("--gptq-model-type", "--model_type", metavar="FAMILY", help="where the folder does not say")
    add("--cpu", action="store_true", help="use no GPU")
    add("--threads", type=integer(1), metavar="N", help="CPU threads (default: one a performance core)")

    add = parser.add_argument_group("size").add_argument
    add(
        "--type",
        type=str.upper,
        choices=FILE_TYPES,
        metavar="T",
        help=f"a GGUF's mix of types: {', '.join(FILE_TYPES)} (default: {FILE_TYPE})",
    )
    add(
        "--target-bits",
        type=_bits_a_weight,
        metavar="B",
        help="measure each matrix's effect, and choose the types that lose least within B bits a weight",
    )

    add = parser.add_argument_group("GPTQ and Marlin").add_argument
    add(
        "--gptq-bits",
        "--wbits",
        type=int,
        choices=(2, 3, 4, 8),
        metavar="B",
        help="2, 3, 4 or 8 (default: 4)",
    )
    add(
        "--groupsize",
        type=int,
        choices=GROUP_SIZES,
        metavar="G",
        help="inputs that share a scale: a power of two from 16 to 1024, or -1 for all of them "
        "(default: 128, or 64 or 32 if the model's widths need it)",
    )
    add(
        "--sym",
        action=argparse.BooleanOptionalAction,
        help="symmetric weights, which every GPTQ reader opens (default); "
        "--no-sym is a little more accurate, and writes gptq_v2",
    )
    add(
        "--act-order",
        action=argparse.BooleanOptionalAction,
        help="round the inputs that matter most first (default: on)",
    )
    add(
        "--static-groups",
        action="store_true",
        default=None,
        help="keep groups in input order, so g_idx is not shuffled",
    )

    add = parser.add_argument_group("calibration").add_argument
    add(
        "--calibration",
        metavar="FILE|wikitext2|c4",
        help="a text or JSON Lines file, or a set from Hugging Face (default: the model writes its own text)",
    )
    add("--window", type=integer(4), metavar="N", help=f"tokens in a window (default: {WINDOW})")
    add("--windows", type=integer(1), default=64, metavar="N", help="windows to calibrate on (default: 64)")


def run(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    _settle_format(args)
    text = None if args.calibration in (None, *CORPORA) else _read_calibration(args.calibration)
    refuse_bad_gguf(args.model, model_dirs(args), bits=0)

    import torch

    from halfbyte.kernels.choice import choose_backend
    from halfbyte.kernels.host import default_threads
    from halfbyte.modules.cli.progress import show_progress
    from halfbyte.modules.convert.output import check_gguf_output, check_output
    from halfbyte.modules.quantize.pipeline import OwnText, quantize_model
    from halfbyte.modules.quantize.text.calibration import spread_windows

    check = check_gguf_output if args.format == "gguf" else check_output
    check(args.out, [], args.force)  # before a download
    checkpoint = _open_float_model(args)
    check(args.out, checkpoint.source.paths, args.force)
    if not checkpoint.source.has_tokenizer:
        place = checkpoint.source.tokenizer_folder
        way_out = "copy the original model's there" if place.is_dir() else "quantize the original model"
        raise HalfbyteError(f"{place} has no tokenizer; {way_out}")
    tokenizer = checkpoint.source.tokenizer()
    positions = checkpoint.spec.max_position_embeddings
    window = args.window or min(WINDOW, positions)
    if window > positions:
        raise UsageError(f"--window {window} is longer than the model's context, {positions} tokens")

    torch.set_num_threads(args.threads or default_threads())
    device = torch.device("cuda" if not args.cpu and torch.cuda.is_available() else "cpu")
    calibration: torch.Tensor | OwnText
    if args.calibration is None:
        backend = choose_backend("auto", args.threads, args.cpu)
        calibration = OwnText(tokenizer, backend, (args.windows, window))
    else:
        text = _calibration_text(args.calibration, text, tokenizer)
        calibration = spread_windows(tokenizer, text, args.calibration, args.windows, window)
    target, asked = _target(args, checkpoint, calibration.shape)
    logger.info(
        "Quantizing %s on %s (%s) with %d windows of %d tokens from %s",
        checkpoint.name,
        device.type.upper(),
        asked,
        *calibration.shape,
        args.calibration or "the model itself",
    )
    with show_progress() as report:
        chosen = quantize_model(
            checkpoint, calibration, target, args.out, device=device, force=args.force, report=report
        )
    logger.info(
        "Wrote %s in %.0f seconds: %s", args.out, time.perf_counter() - started, target.summary(chosen)
    )


def _bits_a_weight(text: str) -> float:
    try:
        bits = float(text.replace(",", "."))
    except ValueError:
        bits = math.nan
    if not 1 <= bits <= 32:
        raise argparse.ArgumentTypeError(f"expected bits a weight from 1 to 32, such as 4.5, not {text!r}")
    return bits


def _settle_format(args: argparse.Namespace) -> None:
    """Fills in the format, and refuses the flags that it would ignore."""
    given = {key: flag for key, flag in GPTQ_FLAGS.items() if getattr(args, key) is not None}
    if args.format is None:
        names_gguf = args.out.suffix.lower() == ".gguf"
        implied = args.type or (not given and (names_gguf or args.target_bits))
        if names_gguf and not implied:
            flag = next(iter(given.values()))
            logger.warning(
                "With %s, %s will be a GPTQ folder; for a GGUF, give --type instead", flag, args.out
            )
        args.format = "gguf" if implied else "gptq"
    if args.format == "gguf" and given:
        raise UsageError(f"a GGUF takes --type or --target-bits, and not {next(iter(given.values()))}")
    if args.type and args.format != "gguf":
        raise UsageError(f"--type is for --format gguf, not {args.format}")
    if args.target_bits:
        fixed = ["--type"] * bool(args.type) + [
            given[key] for key in ("gptq_bits", "groupsize") if key in given
        ]
        if fixed:
            raise UsageError(f"--target-bits chooses each matrix's type; drop it or {fixed[0]}")
        if args.format == "marlin":
            raise UsageError("Marlin has one type; drop --target-bits or --format marlin")


def _target(
    args: argparse.Namespace, checkpoint: "NativeCheckpoint", shape: Sequence[int]
) -> tuple["Target", str]:
    """What to write, and that in words."""
    from halfbyte.modules.quantize.targets import GgufTarget, GptqTarget

    within = args.target_bits and f"{args.format.upper()} within {args.target_bits:g} bits a weight"
    if args.format == "gguf":
        file_type = None if within else args.type or FILE_TYPE
        target = GgufTarget(checkpoint, as_file_name(checkpoint.name), file_type, args.target_bits)
        return target, within or f"GGUF {file_type}"
    scheme = _scheme(args, checkpoint)
    return GptqTarget(checkpoint, scheme, shape, args.format, args.target_bits), within or str(scheme)


def _read_calibration(name: str) -> str:
    try:
        return read_text(Path(name))
    except (FileNotFoundError, IsADirectoryError):
        raise UsageError(
            f"--calibration {name!r} is not a file; give a text or JSON Lines file, {' or '.join(CORPORA)}"
        ) from None


def _calibration_text(name: str, contents: str | None, tokenizer: "Tokenizer") -> str:
    from halfbyte.modules.quantize.text.calibration import text_of_records

    if contents is None:
        from halfbyte.modules.quantize.text.corpora import fetch_corpus

        return fetch_corpus(name)
    return text_of_records(contents, name, tokenizer) if name.lower().endswith(RECORD_SUFFIXES) else contents


def _open_float_model(args: argparse.Namespace) -> "NativeCheckpoint":
    from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
    from halfbyte.loaders.sources.locate import find_model

    floats = WeightChoice(bits=0, family=args.gptq_model_type)
    path = find_model(args.model, model_dirs(args), floats)
    checkpoint = open_native_checkpoint(path, replace(floats, bits=None))
    if checkpoint.quantization.format == "float":
        return checkpoint
    try:  # a folder may hold both
        return open_native_checkpoint(path, floats)
    except HalfbyteError:
        has_table = checkpoint.quantization.format in ("gguf", "mxfp4")
        other_way = "" if has_table else ", or use `convert` to change the format"
        raise HalfbyteError(
            f"{checkpoint.name} is already quantized ({checkpoint.quantization}); "
            f"give the unquantized model{other_way}"
        ) from None


def _scheme(args: argparse.Namespace, checkpoint: "NativeCheckpoint") -> Scheme:
    from halfbyte.loaders.rtn import fitting_group_size
    from halfbyte.modules.convert.marlin import planned_obstacles

    widths = {linear.in_features for linear in checkpoint.block_linears()}
    is_marlin = args.format == "marlin"
    size = args.groupsize or (128 if is_marlin else fitting_group_size(widths))
    bits, symmetric = args.gptq_bits or BITS, args.sym is not False
    reasons = planned_obstacles(checkpoint, bits=bits, group_size=size, symmetric=symmetric)
    if is_marlin and reasons:
        listing = "".join(f"\n  - {reason}" for reason in reasons)
        raise UsageError(f"Marlin cannot hold this; drop --format marlin, or change what you can:{listing}")
    if uneven := sorted(width for width in widths if 0 < size < width and width % size):
        logger.warning(
            "Group size %d does not divide %d inputs. halfbyte reads that, but some programs do not",
            size,
            uneven[0],
        )
    return Scheme(
        bits=bits,
        group_size=size,
        symmetric=symmetric,
        act_order=args.act_order is not False,
        static_groups=bool(args.static_groups) or is_marlin,
    )
