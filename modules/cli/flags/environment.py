"""The keys that the environment gives, which spares them the command line that every user can list."""

import argparse
import os
from collections.abc import Container, Mapping

from halfbyte.modules.cli.flags.parser import UsageError

KEY_VARIABLES = {"api_key": "HALFBYTE_API_KEY", "admin_key": "HALFBYTE_ADMIN_KEY"}


def take_keys() -> dict[str, str]:
    """The keys by their flags' dest. They leave the environment, so that no child process inherits them."""
    return {dest: os.environ.pop(name) for dest, name in KEY_VARIABLES.items() if name in os.environ}


def apply_keys(args: argparse.Namespace, keys: Mapping[str, str], typed: Container[str]) -> None:
    """Sets those that the command takes and the command line leaves open."""
    for dest, key in keys.items():
        if dest in args and dest not in typed:
            if not key.strip():  # such as a secret that is missing, which must not leave the server open
                raise UsageError(f"{KEY_VARIABLES[dest]} is empty; give it a key, or unset it")
            setattr(args, dest, key.strip())
