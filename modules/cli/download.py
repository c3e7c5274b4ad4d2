"""`halfbyte download`: fetches a model from the Hugging Face Hub into the models folder."""

import argparse
import json
import logging
import shlex
from dataclasses import asdict, replace

from halfbyte.kernels.host import available_memory
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.hub.offers import list_offers
from halfbyte.loaders.sources.local.damage import find_damage
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.names import held
from halfbyte.loaders.sources.locate import as_listed
from halfbyte.loaders.sources.quantizations import TAG
from halfbyte.modules.cli.flags.loading import add_model_dir_argument, model_dirs, parse_group_size
from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.cli.progress import show_progress
from halfbyte.modules.ui.formatting import size

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="ORG/NAME, ORG/NAME:BRANCH, ORG/NAME:Q4_K_M, ORG/NAME/FILE.gguf, or a page's address",
    )
    parser.add_argument("--branch", "--revision", metavar="B", help="a branch, tag or commit (default: main)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--force", action="store_true", help="replace the folder, or the GGUF, if it exists")
    mode.add_argument("--list", action="store_true", help="list the quantizations and their sizes instead")
    parser.add_argument("--json", action="store_true", help="with --list: one line of JSON for each")
    add_model_dir_argument(parser)
    choice = parser.add_argument_group("where a branch holds several sets of weights")
    choice.add_argument(
        "--gptq-bits",
        "--wbits",
        type=int,
        choices=(0, 2, 3, 4, 8),
        metavar="B",
        help="prefer the one with these bits in its name; 0: the unquantized one",
    )
    choice.add_argument("--groupsize", type=parse_group_size, metavar="G", help="prefer this group size")


def run(args: argparse.Namespace) -> None:
    hub, model_dir = _hub_model(args), model_dirs(args)[0].absolute()
    if args.json and not args.list:
        raise UsageError("--json goes with --list")
    if args.list:
        _list(hub, args)
        return
    if not args.force:
        own = [model for model in local_models([model_dir], stores=()) if not model.store]
        there = held(own, hub, args.gptq_bits)
        if there and (not there.gguf or there.gguf.suits(args.gptq_bits)):
            if damage := find_damage(there.path):
                logger.warning("%s is there, but cannot load: %s. --force replaces it", there.path, damage)
            else:
                logger.info("%s is already there; --force downloads it again", there.path)
            return
        folder = model_dir / hub.folder_name
        if (
            not hub.quantization
            and folder.exists()
            and not any(model.path.is_relative_to(folder) for model in own)
        ):
            raise UsageError(f"{folder} exists and is not a model; move it, or add --force to replace it")

    from halfbyte.loaders.sources.hub.download import download_model

    with show_progress() as report:
        path = download_model(
            hub, model_dir, bits=args.gptq_bits, group_size=args.groupsize, force=args.force, report=report
        )
    name = as_listed(LocalModel(name=str(path), path=path), model_dir).name
    logger.info("Downloaded %s. Serve it with --model %s", path, shlex.quote(name))


def _hub_model(args: argparse.Namespace) -> HubModel:
    if not (hub := HubModel.parse(args.model, needs_owner=False)):
        raise UsageError(f"{args.model!r} is not a Hugging Face id; give ORG/NAME")
    if args.branch and hub.branch not in (None, args.branch):
        tagged = hub.without_branch()
        if not tagged or not TAG.fullmatch(tagged.quantization or ""):
            raise UsageError(f"{args.model} names a branch, and --branch names another; drop one of them")
        hub = tagged
    return replace(hub, branch=args.branch or hub.branch)


def _list(hub: HubModel, args: argparse.Namespace) -> None:
    offers, free = list_offers(hub, args.gptq_bits, args.groupsize), available_memory()
    width = max(len(offer.label) for offer in offers)
    for offer in offers:
        if args.json:
            print(json.dumps({"version": SCHEMA_VERSION, **asdict(offer)}))
        else:
            verdict = "fits" if offer.memory_bytes <= free else "too much"
            memory = f"about {size(offer.memory_bytes)} of memory, {verdict}"
            note = "  (default)" if offer.is_default else ""
            print(f"{offer.label:<{width}}  {size(offer.size_bytes):>9}  {memory}{note}")
