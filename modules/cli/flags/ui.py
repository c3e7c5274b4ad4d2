"""The flags of the browser's pages."""

import argparse
from pathlib import Path

from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.cli.folders import data_folder
from halfbyte.modules.ui.options import UiSettings

PAGE_FLAGS = ("chat", "notebook", "no_stream", "auto_launch", "settings", "multi_user")


def add_ui_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("browser")
    first = group.add_mutually_exclusive_group()
    first.add_argument("--chat", "--cai-chat", action="store_true", help="open on the Chat tab (the default)")
    first.add_argument("--notebook", action="store_true", help="open on the Notebook tab")
    group.add_argument("--no-stream", action="store_true", help="show a reply in the page once it is whole")
    group.add_argument("--auto-launch", action="store_true", help="open the page in the default browser")
    add_user_data_argument(group)
    group.add_argument(
        "--settings",
        type=Path,
        metavar="FILE",
        help="default settings, as YAML or JSON (default: settings.yaml in the user-data folder)",
    )
    group.add_argument(
        "--multi-user", action="store_true", help="give each browser its own chats, and save none to disk"
    )


def add_user_data_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--user-data-dir",
        type=Path,
        default=data_folder() / "user_data",
        metavar="DIR",
        help="the folder of chats, characters and saved options (default: %(default)s)",
    )


def ui_settings(args: argparse.Namespace) -> UiSettings:
    given = [name for name in PAGE_FLAGS if getattr(args, name)]
    if given and getattr(args, "nowebui", False):
        flag = "--" + given[0].replace("_", "-")
        raise UsageError(f"{flag} is for the page, which --nowebui turns off; drop one of them")
    return UiSettings(
        user_data=args.user_data_dir.expanduser(),
        settings_file=args.settings and args.settings.expanduser(),
        notebook_first=args.notebook,
        stream=not args.no_stream,
        auto_launch=args.auto_launch,
        multi_user=args.multi_user,
    )
