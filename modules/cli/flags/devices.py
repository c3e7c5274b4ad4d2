"""The flags that spread a model over several devices."""

import argparse
import re
from dataclasses import replace

from halfbyte.modules.cli.flags.parser import UsageError, integer
from halfbyte.modules.model.options import LoadOptions


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several devices")
    group.add_argument(
        "--tensor-parallel",
        type=integer(1),
        default=1,
        metavar="N",
        help="split every layer among N processes on this machine, each with a GPU if there are any",
    )
    group.add_argument(
        "--gpu-layers",
        "--n-gpu-layers",
        "--pre_layer",
        "--gptq-pre-layer",
        type=integer(-1),
        nargs="+",
        default=[],
        metavar="N",
        help="run N layers on GPUs and the rest on the CPU; several values are running totals, one for each "
        "GPU (default: -1, as many as fit)",
    )
    group.add_argument(
        "--gpu-memory",
        type=parse_size,
        nargs="+",
        default=[],
        metavar="GIB",
        help="the most that weights and KV cache take on each GPU, such as 10 5 or 3500MiB",
    )
    group.add_argument("--cpu-memory", type=parse_size, metavar="GIB", help="the same for main memory")
    group.add_argument(
        "--cpu-moe",
        action="store_true",
        help="keep a mixture's routed experts in main memory and run them on the CPU, with the rest on GPUs",
    )
    group.add_argument(
        "--auto-devices", action="store_true", help="place layers by the free memory, and print the plan"
    )


def with_devices(options: LoadOptions, args: argparse.Namespace) -> LoadOptions:
    automatic = args.gpu_layers == [-1]
    layers, memory = () if automatic else tuple(args.gpu_layers), tuple(args.gpu_memory)
    if -1 in layers or list(layers) != sorted(layers):
        raise UsageError(
            "several values of --gpu-layers are running totals, as in 30 60 for 30 layers on each"
        )
    if len(layers) > 1 and len(memory) not in (0, len(layers)):
        raise UsageError(
            "--gpu-layers and --gpu-memory name different numbers of GPUs; give each a value for each"
        )
    if args.cpu_memory == 0:
        raise UsageError("--cpu-memory must be more than 0; to keep every layer on GPUs, give --gpu-layers")
    if (any(layers) or any(memory)) and (options.cpu_only or options.kernels in ("cpu", "reference")):
        other = "--cpu" if options.cpu_only else f"--kernels {options.kernels}"
        raise UsageError(
            f"{other} contradicts --gpu-{'layers' if any(layers) else 'memory'}; drop one of them"
        )
    options = replace(
        options,
        tensor_parallel=args.tensor_parallel,
        gpu_layers=layers,
        gpu_memory=memory,
        cpu_memory=args.cpu_memory,
        auto_devices=args.auto_devices or automatic,
        cpu_moe=args.cpu_moe or None,
    )
    if options.tensor_parallel > 1 and options.places_layers:
        raise UsageError(
            "--tensor-parallel splits every layer, so it cannot go with --gpu-layers, --gpu-memory, "
            "--cpu-memory, --cpu-moe or --auto-devices; choose one way"
        )
    return options


def parse_size(text: str) -> int:
    """Bytes."""
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([GM])i?B?)?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(
            f"expected GiB, such as 10 or 7.5, or a size such as 3500MiB, not {text!r}"
        )
    return int(float(match[1]) * 2 ** (20 if match[2] in ("M", "m") else 30))
