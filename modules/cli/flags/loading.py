"""The flags that say how to load a model, shared by every command that loads one."""

import argparse
import os
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.local.adapters import LocalAdapter, find_adapter
from halfbyte.loaders.sources.local.stores import is_store
from halfbyte.modules.cli.flags.devices import add_device_arguments, with_devices
from halfbyte.modules.cli.flags.parser import Replaced, UsageError, integer
from halfbyte.modules.cli.folders import data_folder
from halfbyte.modules.model.options import KV_BITS, LoadOptions

MODEL_HELP = "a local model's name, a path to a folder or a GGUF, or a Hugging Face id"


def add_model_dir_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--model-dir",
        type=Path,
        action="append",
        metavar="DIR",
        help="a folder of local models; it can be repeated, and downloads go to the first "
        f"(default: {str(default_model_dir()).replace('%', '%%')})",
    )


def default_model_dir() -> Path:
    return data_folder() / "models"


def model_dirs(args: argparse.Namespace) -> tuple[Path, ...]:
    """The folders of --model-dir. The first is written to, so it is never another program's store."""
    given = [Path(os.path.expanduser(folder)) for folder in args.model_dir or ()]
    own = next((folder for folder in given if not is_store(folder)), default_model_dir())
    return tuple(dict.fromkeys([own, *given]))


def add_source_arguments(group: argparse._ActionsContainer, rounds: bool = False) -> None:
    """The flags that find a model and choose among its files."""
    add_model_dir_argument(group)
    group.add_argument(
        "--gptq-bits",
        "--wbits",
        type=int,
        choices=(0, 2, 3, 4, 8),
        metavar="B",
        help="2, 3, 4 or 8: pick the file with these bits"
        f"{', or quantize a float model while loading' * rounds}; "
        "0: unquantized (default: what the files hold)",
    )
    group.add_argument(
        "--gptq-model-type",
        "--model_type",
        metavar="FAMILY",
        help="the architecture, such as llama or opt, where the folder does not say",
    )
    group.add_argument(
        "--groupsize", type=parse_group_size, metavar="G", help="inputs that share a scale; -1 is all of them"
    )


def weight_choice(args: argparse.Namespace) -> WeightChoice:
    return WeightChoice(args.gptq_bits, args.groupsize, args.gptq_model_type)


def add_tokenizer_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--tokenizer", metavar="MODEL", help="take this model's tokenizer, as a FasterTransformer export must"
    )


def add_kv_bits_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--kv-bits",
        type=int,
        choices=KV_BITS,
        metavar="B",
        help="8 or 16: the bits of the KV cache; 8 takes about half the memory (default: 16)",
    )


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the loading flags. The command adds `model` itself, as a flag or by position."""
    group = parser.add_argument_group("loading")
    add_source_arguments(group, rounds=True)
    add_tokenizer_argument(group)
    group.add_argument(
        "--mmproj",
        type=Path,
        metavar="FILE",
        help="a GGUF with the model's tower for pictures (default: its own, or the mmproj beside it)",
    )
    group.add_argument(
        "--exact-head", action="store_true", help="keep a quantized model's float output head in 16 bits"
    )
    group.add_argument(
        "--ctx-size",
        "--n_ctx",
        "--max_seq_len",
        type=integer(1),
        metavar="N",
        help="the most tokens in a prompt and its reply together "
        "(default: the model's own, as far as memory allows)",
    )
    add_kv_bits_argument(group)
    group.add_argument(
        "--kernels",
        choices=("auto", "cuda", "cpu", "reference"),
        default="auto",
        help="the backend (default: auto, the fastest that runs here)",
    )
    group.add_argument("--cpu", action="store_true", help="use no GPU")
    group.add_argument(
        "--threads",
        type=integer(1),
        metavar="N",
        help="CPU threads of each rank (default: one for each performance core, shared among the ranks)",
    )
    group.add_argument("--load-in-4bit", action=Replaced, const="--gptq-bits 4")
    add_device_arguments(parser)


def add_lora_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--lora",
        action="append",
        metavar="PATH",
        help="the model's default LoRA adapter: a PEFT folder, a GGUF, or a local adapter's name",
    )


def chosen_lora(args: argparse.Namespace) -> LocalAdapter | None:
    if not args.lora:
        return None
    if len(args.lora) > 1:
        raise UsageError(
            "--lora takes one adapter; put the others in a model folder, and ask for each by name"
        )
    if not args.model:
        raise UsageError("--lora needs --model, the base that the adapter runs on")
    try:
        return find_adapter(args.lora[0], model_dirs(args))
    except LoadError as error:
        raise UsageError(str(error)) from error


def load_options(args: argparse.Namespace) -> LoadOptions:
    """The loading flags' values. `model` is empty if the command line names none."""
    if args.cpu and args.kernels == "cuda":
        raise UsageError("--cpu contradicts --kernels cuda; drop one of them")
    first, *others = model_dirs(args)
    options = LoadOptions(
        model=args.model or "",
        model_dir=first,
        more_model_dirs=tuple(others),
        bits=args.gptq_bits,
        family=args.gptq_model_type,
        group_size=args.groupsize,
        kernels=args.kernels,
        cpu_only=args.cpu,
        threads=args.threads,
        context_size=args.ctx_size,
        kv_bits=args.kv_bits,
        exact_head=args.exact_head,
        tokenizer=args.tokenizer,
        mmproj=args.mmproj and Path(os.path.expanduser(args.mmproj)),
    )
    return with_devices(options, args)


def parse_group_size(text: str) -> int:
    if text != "-1" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected -1 or a size such as 128, not {text!r}")
    return int(text)
