"""`halfbyte list`: the models on this machine, by the names that MODEL and a request take."""

import argparse
import json
import logging

from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.sizes import stored_bytes
from halfbyte.modules.cli.flags.loading import add_model_dir_argument, model_dirs
from halfbyte.modules.cli.flags.parser import add_config_argument
from halfbyte.modules.cli.terminal.text import printable
from halfbyte.modules.ui.formatting import size

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_dir_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each model")
    add_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    folders = model_dirs(args)
    models = local_models(folders)
    if not models:
        logger.info("%s holds no model; fetch one with halfbyte download ORG/NAME", folders[0])
    elif args.json:
        for model in models:
            entry = {"version": SCHEMA_VERSION, "name": model.name, "task": model.task}
            entry |= {"size_bytes": stored_bytes(model), "path": str(model.path)}
            print(json.dumps(entry | {"store": model.store, "problem": model.problem}))
    else:
        rows = [("NAME", "TASK", "SIZE", "WHERE")]
        for model in models:
            where = f"{model.store or model.root}" + f" (cannot load: {model.problem})" * bool(model.problem)
            rows.append((printable(model.name), model.task, size(stored_bytes(model)), printable(where)))
        width = max(len(name) for name, *_ in rows)
        for name, task, amount, where in rows:
            print(f"{name:<{width}}  {task:<8}  {amount:>9}  {where}")
