"""The argument parser, actions and types that every command shares."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from halfbyte.kernels.errors import HalfbyteError


class UsageError(HalfbyteError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line. It takes no abbreviations, which new flags could break."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class Replaced(argparse.Action):
    """A flag that people know from elsewhere: `action=Replaced, const="what to use instead"`."""

    def __init__(self, option_strings: list[str], dest: str, const: str) -> None:
        hidden = argparse.SUPPRESS
        super().__init__(option_strings, dest, nargs="?", const=const, default=hidden, help=hidden)

    def __call__(self, parser: object, namespace: object, values: object, flag: str | None = None) -> None:
        raise UsageError(f"{flag} is not supported; use {self.const}")


class PrintVersion(argparse.Action):
    """--version. argparse's own action would have the version looked up at every start."""

    def __init__(self, option_strings: list[str], dest: str) -> None:
        super().__init__(option_strings, dest, nargs=0, default=argparse.SUPPRESS, help="print the version")

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"halfbyte {version('halfbyte')}")
        parser.exit()


def integer(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    """An argument type for whole numbers within bounds."""
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"

    def convert(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            value = minimum - 1
        if value < minimum or (maximum is not None and value > maximum):
            raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, not {text!r}")
        return value

    return convert
