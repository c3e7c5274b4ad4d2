"""`halfbyte list`: the models and adapters on this machine, by the names that MODEL and a request take."""

import argparse
import json
import logging
from typing import NamedTuple

from halfbyte.loaders.sources.local.adapters import local_adapters
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.sizes import stored_bytes
from halfbyte.modules.cli.flags.loading import add_model_dir_argument, model_dirs
from halfbyte.modules.cli.flags.parser import add_config_argument
from halfbyte.modules.cli.terminal.text import printable
from halfbyte.modules.ui.formatting import size

logger = logging.getLogger(__name__)

SCHEMA_VERSION = 1


class Entry(NamedTuple):
    name: str
    task: str
    size_bytes: int
    path: str
    store: str | None
    problem: str | None
    where: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_dir_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each model")
    add_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    folders = model_dirs(args)
    models = local_models(folders)
    entries = [
        Entry(
            each.name,
            each.task,
            stored_bytes(each),
            str(each.path),
            each.store,
            each.problem,
            each.store or str(each.root),
        )
        for each in models
    ]
    for each in local_adapters(folders, [model.name for model in models]):
        stored = sum(path.stat().st_size for path in each.files if path.is_file())
        entries.append(Entry(each.name, "adapter", stored, str(each.path), None, None, str(each.path.parent)))
    if not entries:
        logger.info("%s holds no model; fetch one with halfbyte download ORG/NAME", folders[0])
    elif args.json:
        for entry in entries:
            print(
                json.dumps(
                    {"version": SCHEMA_VERSION}
                    | {key: value for key, value in entry._asdict().items() if key != "where"}
                )
            )
    else:
        rows = [("NAME", "TASK", "SIZE", "WHERE")]
        for entry in entries:
            where = entry.where + f" (cannot load: {entry.problem})" * bool(entry.problem)
            rows.append((printable(entry.name), entry.task, size(entry.size_bytes), printable(where)))
        width = max(len(name) for name, *_ in rows)
        for name, task, amount, where in rows:
            print(f"{name:<{width}}  {task:<8}  {amount:>9}  {where}")
