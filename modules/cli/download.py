"""`halfbyte download`: fetches a model from the Hugging Face Hub into the models folder."""

import argparse
import logging
import shlex

from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.locate import is_model
from halfbyte.modules.cli.flags.loading import add_model_dir_argument, parse_group_size
from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.cli.progress import show_progress

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="ORG/NAME, ORG/NAME:BRANCH, or the model's address")
    parser.add_argument("--branch", "--revision", metavar="B", help="a branch, tag or commit (default: main)")
    parser.add_argument("--force", action="store_true", help="replace the folder if it exists")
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
    if not (hub := HubModel.parse(args.model, needs_owner=False)):
        raise UsageError(f"{args.model!r} is not a Hugging Face id; give ORG/NAME")
    if args.branch and hub.branch not in (None, args.branch):
        raise UsageError(f"{args.model} names a branch, and --branch names another; drop one of them")
    hub = HubModel(hub.repo_id, args.branch or hub.branch)
    folder = args.model_dir.expanduser().absolute() / hub.folder_name
    if folder.exists() and not args.force:
        if not is_model(folder):
            raise UsageError(f"{folder} exists and is not a model; move it, or add --force to replace it")
        logger.info("%s is already there; --force downloads it again", folder)
        return

    from halfbyte.loaders.sources.download import download_model

    with show_progress() as report:
        download_model(
            hub, folder, bits=args.gptq_bits, group_size=args.groupsize, force=args.force, report=report
        )
    logger.info("Downloaded %s. Serve it with --model %s", folder, shlex.quote(folder.name))
