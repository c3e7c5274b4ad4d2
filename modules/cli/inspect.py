"""`halfbyte inspect`: what a checkpoint is, what memory it needs, and whether Marlin can hold it."""

import argparse
import json
import logging
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.early_check import refuse_bad_gguf
from halfbyte.loaders.sources.locate import ModelDirs, locate_model
from halfbyte.modules.cli.flags.loading import (
    MODEL_HELP,
    add_kv_bits_argument,
    add_source_arguments,
    model_dirs,
    weight_choice,
)
from halfbyte.modules.ui.formatting import size

if TYPE_CHECKING:
    from halfbyte.modules.convert.inspection import Inspection

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each model")
    add_source_arguments(parser)
    add_kv_bits_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Describes each model. One that cannot be read does not stop the others, but makes the status 1."""
    status, choice, folders = 0, weight_choice(args), model_dirs(args)
    for index, name in enumerate(args.models):
        entry = {"version": SCHEMA_VERSION, "model": name}
        try:
            found = _inspect(name, folders, choice, args.kv_bits or 16)
        except (HalfbyteError, OSError) as error:
            logger.debug("Could not inspect %s", name, exc_info=True)
            print(f"halfbyte: error: {error}", file=sys.stderr, flush=True)
            status, text = 1, json.dumps(entry | {"error": str(error)}) if args.json else ""
        else:
            text = json.dumps(entry | asdict(found)) if args.json else "\n" * bool(index) + _describe(found)
        if text:
            print(text, flush=True)
    return status


def _inspect(name: str, folders: ModelDirs, choice: WeightChoice, kv_bits: int) -> "Inspection":
    refuse_bad_gguf(name, folders, choice.bits)

    from halfbyte.modules.convert.inspection import inspect_model

    local = locate_model(name, folders, choice)
    found = inspect_model(local.path, choice, kv_bits)
    return replace(found, name=local.name or found.name)


def _describe(found: "Inspection") -> str:
    rows = {
        "Model": found.name,
        "Weights": found.path,
        "Task": {"generate": "", "embed": "embedding", "rerank": "reranking"}[found.task],
        "Family": found.family + ("" if found.native else " (runs through transformers)"),
        "Format": found.format,
        **(_types(found) if found.file_type else _groups(found)),
        "Parameters": f"{found.parameters:,}",
        **_blocks(found),
        "Size": f"{size(found.size_bytes)} on disk",
        "Memory": f"{size(found.memory_bytes)}: {size(found.weights_bytes)} of weights, and "
        f"{size(found.kv_cache_bytes)} for a context of {found.context_size} tokens",
        "Marlin": "yes" if found.marlin.fits else f"\n{'':12}- ".join(["no", *found.marlin.reasons]),
    }
    return "\n".join(f"{label:<12}{value}" for label, value in rows.items() if value)


def _blocks(found: "Inspection") -> dict[str, str]:
    def among(layers: int) -> str:
        return f"in {layers} of {found.layers} layers"

    rows = {}
    if found.active_parameters not in (None, found.parameters):
        rows["Active"] = f"{found.active_parameters:,} parameters for each token of text"
    if experts := found.experts:
        rows["Experts"] = f"{experts.chosen} chosen from {experts.count}, {among(experts.layers)}"
    if windows := found.windows:
        rows["Window"] = f"{windows.tokens} tokens, {among(windows.layers)}"
    if state := found.state:
        rows["State"] = f"{size(state.size_bytes)} for each sequence, {among(state.layers)}"
    return rows


def _groups(found: "Inspection") -> dict[str, str]:
    return {
        "Bits": f"{found.bits}{' (some layers differ)' * found.mixed}",
        "Group size": {None: "none", -1: "-1 (per-channel)"}.get(found.group_size, str(found.group_size)),
        "Act-order": "yes" if found.act_order else "no",
        "Symmetric": {None: "", True: "yes", False: "no"}[found.symmetric],
    }


def _types(found: "Inspection") -> dict[str, str]:
    lines = (
        f"{one.type:<8}{size(one.size_bytes):>10} in {one.tensors} tensor{'s' * (one.tensors > 1)}"
        for one in found.tensor_types
    )
    bits = 8 * sum(one.size_bytes for one in found.tensor_types) / found.parameters
    return {"File type": f"{found.file_type}, {bits:.2f} bits a weight", "Tensors": f"\n{'':12}".join(lines)}
