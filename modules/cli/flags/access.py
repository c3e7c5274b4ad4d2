"""The flags that say who may use the server."""

import argparse
import re
import socket
from pathlib import Path

from halfbyte.modules.api.access import Access
from halfbyte.modules.cli.flags.environment import KEY_VARIABLES
from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.cli.text_files import read_text


def add_access_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("access")
    group.add_argument(
        "--api-key",
        type=_key,
        metavar="K",
        help=f"require this key, in the API and the page (default: ${KEY_VARIABLES['api_key']})",
    )
    group.add_argument(
        "--admin-key",
        type=_key,
        metavar="K",
        help=f"require this key for loading and downloading models (default: ${KEY_VARIABLES['admin_key']})",
    )
    group.add_argument("--gradio-auth", metavar="U:P", help="the page's accounts, with commas between them")
    group.add_argument("--gradio-auth-path", type=Path, metavar="FILE", help="a file of such accounts")
    group.add_argument(
        "--allow-host",
        action="append",
        default=[],
        type=_host,
        metavar="NAME",
        help="another name that clients reach this server by, such as a proxy's; * is any",
    )
    group.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="URL",
        help="a site whose pages may call the API, such as http://localhost:8000; * is any",
    )
    group.add_argument(
        "--subpath",
        type=_subpath,
        default="",
        metavar="/PATH",
        help="the path that a proxy serves this server under, such as /llm",
    )


def access_settings(args: argparse.Namespace, host: str | None, exposed: bool) -> Access:
    """Who may use the server, from the flags.

    `host` is the address, if one was named. An `exposed` server is meant for other machines too.
    """
    accounts = {} if args.gradio_auth is None else _accounts(args.gradio_auth, "--gradio-auth")
    if (path := args.gradio_auth_path) is not None:
        accounts |= _accounts(read_text(path), str(path))
    if accounts and args.nowebui:
        raise UsageError("--gradio-auth is for the page, which --nowebui turns off; use --api-key")
    names = {host} if host else set()
    if exposed:
        machine = socket.gethostname()
        names |= {machine, f"{machine.partition('.')[0]}.local"}
    return Access(
        api_key=args.api_key,
        admin_key=args.admin_key,
        accounts=accounts,
        any_address=exposed,
        machine_names=frozenset(map(str.lower, names)),
        hosts=frozenset(map(str.lower, args.allow_host)),
        origins=frozenset(args.allow_origin),
        subpath=args.subpath,
    )


def _accounts(text: str, source: str) -> dict[str, str]:
    """An error quotes nothing, since any part of it may be a password."""
    entries = [entry.strip().partition(":") for entry in re.split("[,\r\n]", text) if entry.strip()]
    if not entries or not all(name and password for name, _, password in entries):
        raise UsageError(f"{source} must hold USER:PASSWORD pairs, with commas or new lines between them")
    return {name: password for name, _, password in entries}


def _key(text: str) -> str:
    if not text.strip():  # such as an unset shell variable, which must not leave the server open
        raise argparse.ArgumentTypeError("the key is empty; give one, or drop the flag")
    return text.strip()


def _host(text: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", text):
        raise argparse.ArgumentTypeError(f"expected a name alone, such as llm.example.org, not {text!r}")
    return text


def _subpath(text: str) -> str:
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*/?", text, re.ASCII):
        raise argparse.ArgumentTypeError(
            f"expected a path such as /llm, from its first slash on, not {text!r}; "
            "the proxy's name goes in --allow-host"
        )
    return text.removesuffix("/")


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+/?", text):
        raise argparse.ArgumentTypeError(f"expected a site such as http://localhost:8000, not {text!r}")
    return text.lower().removesuffix("/")
