"""`halfbyte convert`: writes a model in another format."""

import argparse
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from halfbyte.kernels.host import default_threads
from halfbyte.loaders.progress import Report
from halfbyte.loaders.sources.early_check import refuse_bad_gguf
from halfbyte.loaders.sources.local.model import as_file_name
from halfbyte.loaders.sources.locate import as_listed, find_tokenizer, locate_model
from halfbyte.loaders.task import KINDS
from halfbyte.modules.cli.flags.loading import (
    MODEL_HELP,
    add_source_arguments,
    add_tokenizer_argument,
    model_dirs,
    weight_choice,
)
from halfbyte.modules.cli.flags.parser import UsageError, integer
from halfbyte.modules.cli.progress import show_progress
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load

if TYPE_CHECKING:
    from halfbyte.loaders.checkpoints.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

EXPORT = "fastertransformer"
FORMATS = ("marlin", "gptq", "float", "gguf", EXPORT)
FORMATS_OF_FLAG = {
    "dtype": ("float", "gguf", EXPORT),
    "tensor_parallel": (EXPORT,),
    "processes": (EXPORT,),
    "model_name": (EXPORT,),
    "with_tokenizer": (EXPORT,),
}
# Marlin's and NVIDIA's converters have no --to, so their spellings stand for it.
FORMAT_OF_ALIAS = {"--model-id": "marlin", "-i": EXPORT, "-in_file": EXPORT, "--in_file": EXPORT}
SAMPLE_PROMPT = "The capital of France is"
SAMPLE_TOKENS = 32


class _ModelAlias(argparse.Action):
    def __call__(
        self, parser: object, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        namespace.aliased_model, namespace.implied_format = value, FORMAT_OF_ALIAS[flag or ""]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        *FORMAT_OF_ALIAS, action=_ModelAlias, dest="aliased_model", metavar="MODEL", help="the same as MODEL"
    )
    parser.set_defaults(implied_format=None)
    parser.add_argument("--to", choices=FORMATS, help="the format to write")
    parser.add_argument(
        "--out",
        "--save-path",
        "-o",
        "-saved_dir",
        "--saved_dir",
        type=Path,
        metavar="DIR",
        help="the folder to write, or a .gguf file (default: NAME-FORMAT under --model-dir)",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("--do-generation", action="store_true", help="print a sample from the result")
    parser.add_argument(
        "--dtype",
        "-weight_data_type",
        "--weight_data_type",
        choices=("fp16", "bf16", "fp32"),
        help="for float and fastertransformer (default: fp16 if the source is, and otherwise fp32), "
        "and for gguf, which alone takes bf16 (default: as the source is)",
    )
    export = parser.add_argument_group(EXPORT)
    export.add_argument(
        "--tensor-parallel",
        "-i_g",
        "-infer_gpu_num",
        "--infer_gpu_num",
        type=integer(1),
        metavar="N",
        help="the GPUs to split the model for (default: 1)",
    )
    export.add_argument(
        "--processes",
        "-p",
        "-processes",
        type=integer(1),
        metavar="N",
        help="worker processes (default: one for each core, up to 4)",
    )
    export.add_argument(
        "--model-name",
        "-m_n",
        "-model_name",
        "--model_name",
        metavar="NAME",
        help="the name in config.ini (default: gptneox)",
    )
    export.add_argument(
        "--with-tokenizer",
        action="store_true",
        default=None,
        help="write the tokenizer too, so that the export loads without --tokenizer",
    )
    source = parser.add_argument_group("source")
    add_source_arguments(source)
    add_tokenizer_argument(source)


def run(args: argparse.Namespace) -> None:
    name, to = _check(args)
    folders, choice = model_dirs(args), weight_choice(args)
    refuse_bad_gguf(name, folders, choice.bits)

    from halfbyte.loaders.checkpoints.selection import open_checkpoint
    from halfbyte.modules.convert.output import check_gguf_output, check_output

    if args.out and to != EXPORT:  # before a download
        (check_gguf_output if to == "gguf" else check_output)(args.out, [], args.force)
    with show_progress() as report:
        local = as_listed(locate_model(name, folders, choice, report), folders)
        if local.task != "generate":
            raise UsageError(
                f"{name} is {KINDS[local.task]}, and only chat models are converted; serve it as it is"
            )
        model = open_checkpoint(local.path, choice, rounds=False)
        if args.tokenizer:
            model.source.tokenizer_folder = find_tokenizer(args.tokenizer, folders)
        tokenizer = model.source.tokenizer_folder
        holds_tokenizer = to != EXPORT or args.with_tokenizer
        if holds_tokenizer or args.do_generation:
            model.source.tokenizer()  # a result without one could not be served
        stem = as_file_name(local.name or model.name)
        out = (args.out or folders[0] / f"{stem}-{to}").expanduser()
        if to == "gguf":
            written = _write_gguf(model, out, stem, args, report)
        else:
            written = _write(model, to, out, args, report)
    flags = ["--model", str(written), *([] if holds_tokenizer else ["--tokenizer", str(tokenizer)])]
    logger.info("Wrote %s. Serve it with %s", written, shlex.join(flags))
    if args.do_generation:
        own_tokenizer = None if holds_tokenizer else str(tokenizer)
        print(
            _sample(LoadOptions(model=str(written.resolve()), model_dir=folders[0], tokenizer=own_tokenizer))
        )


def _check(args: argparse.Namespace) -> tuple[str, str]:
    """The model and the format."""
    if (args.model is None) == (args.aliased_model is None):
        raise UsageError("name one model to convert (see halfbyte convert --help)")
    if not (to := args.to or args.implied_format):
        raise UsageError(f"add --to with one of {', '.join(FORMATS)}")
    for key, formats in FORMATS_OF_FLAG.items():
        if getattr(args, key) is not None and to not in formats:
            raise UsageError(
                f"--{key.replace('_', '-')} is for --to {' or '.join(formats)}, not {to}; drop it"
            )
    if args.dtype == "bf16" and to != "gguf":
        raise UsageError(f"--dtype bf16 is for --to gguf, not {to}; give fp32, which holds it exactly")
    if args.tokenizer and to == EXPORT and not (args.do_generation or args.with_tokenizer):
        raise UsageError("a FasterTransformer export holds no tokenizer; give --tokenizer when you serve it")
    return args.model or args.aliased_model or "", to


def _write(model: "Checkpoint", to: str, out: Path, args: argparse.Namespace, report: Report) -> Path:
    from halfbyte.modules.convert.fastertransformer import export_fastertransformer
    from halfbyte.modules.convert.output import output_folder
    from halfbyte.modules.convert.writer import exact_dtype, write_float, write_quantized

    dtype = args.dtype or exact_dtype(model)
    if to == EXPORT:
        return export_fastertransformer(
            model,
            out,
            ranks=args.tensor_parallel or 1,
            dtype=dtype,
            processes=args.processes or min(4, default_threads()),
            model_name=args.model_name or "gptneox",
            with_tokenizer=bool(args.with_tokenizer),
            force=args.force,
            report=report,
        )
    with output_folder(out, [*model.source.paths, model.source.tokenizer_folder], args.force) as folder:
        if to == "float":
            write_float(model, folder, dtype, report=report)
        else:
            packing: Literal["marlin", "gptq"] = "marlin" if to == "marlin" else "gptq"
            write_quantized(model, folder, packing, report=report)
    return out


def _write_gguf(model: "Checkpoint", out: Path, stem: str, args: argparse.Namespace, report: Report) -> Path:
    from halfbyte.loaders.checkpoints.native import NativeCheckpoint
    from halfbyte.modules.convert.gguf.exact import exact_types, file_type_of, write_exact
    from halfbyte.modules.convert.gguf.plan import plan_file
    from halfbyte.modules.convert.output import ConvertError, check_gguf_output, gguf_output, gguf_path

    if not isinstance(model, NativeCheckpoint):
        raise ConvertError(
            f"{model.name} runs through transformers, and only a native family is written as a GGUF; "
            "use llama.cpp's convert_hf_to_gguf.py"
        )
    sources = [*model.source.paths, model.source.tokenizer_folder]
    check_gguf_output(out, sources, args.force)
    plan = plan_file(model)
    types = exact_types(plan, args.dtype, report)
    name = f"{stem}-{file_type_of(plan, types)}"
    with gguf_output(out, name, sources, args.force) as path:
        write_exact(plan, path, types, report)
    return gguf_path(out, name)


def _sample(options: LoadOptions) -> str:
    from halfbyte.modules.engine.core import Engine
    from halfbyte.modules.engine.events import Delta
    from halfbyte.modules.engine.request import Request, Sampling
    from halfbyte.modules.model.load import load_model

    model = load_model(plan_load(options))
    engine, text = Engine(model.runner, model.tokenizer), SAMPLE_PROMPT
    engine.submit(0, Request(SAMPLE_PROMPT, max_tokens=SAMPLE_TOKENS, sampling=Sampling(temperature=0)))
    while engine.busy:
        for _, event in engine.step():
            if isinstance(event, Exception):
                raise event
            text += event.text if isinstance(event, Delta) else ""
    return text
