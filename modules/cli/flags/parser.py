"""The argument parser, actions and types that every command shares."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from halfbyte.kernels.errors import HalfbyteError


class UsageError(HalfbyteError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line. It takes no abbreviations, which new flags could break."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    @property
    def pointer(self) -> str:
        """What ends each of its errors."""
        return f" (see {self.prog} --help)"

    def error(self, message: str) -> NoReturn:
        raise UsageError(message + self.pointer)

    def flags(self) -> dict[str, argparse.Action]:
        """The actions, by each of their spellings."""
        return {flag: action for action in self._actions for flag in action.option_strings}

    def typed(self, words: Sequence[str]) -> dict[str, object]:
        """The values that `words` give, by dest, without the defaults."""
        unset = argparse.Namespace(**dict.fromkeys(action.dest for action in self._actions))
        values = vars(self.parse_args(words, unset))
        return {dest: value for dest, value in values.items() if value is not None}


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


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a YAML or JSON file of the server's flags, as in `model-dir: DIR`; flags given here win",
    )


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
