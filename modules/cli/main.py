"""Picks the command, runs it, and turns a user's mistake into a short message."""

import argparse
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.cli.flags.environment import apply_keys, take_keys
from halfbyte.modules.cli.flags.parser import Parser, PrintVersion, UsageError
from halfbyte.modules.cli.logs import configure_logging

# Each is a module of this package with `add_arguments(parser)` and `run(args)`, imported only when it is
# used. `run` may return an exit status. With no command, `serve` runs.
COMMANDS = {
    "chat": "talk with a model in the terminal",
    "download": "fetch a model from Hugging Face",
    "list": "list the models on this machine",
    "remove": "delete a model from the model folder",
    "inspect": "say what a checkpoint is and how much memory it needs",
    "quantize": "quantize a float model, to GGUF, GPTQ or Marlin",
    "convert": "write a checkpoint in another format",
    "doctor": "say which kernels run here, and check them",
    "bench": "measure decode and prefill speed",
    "perplexity": "measure how well a model predicts a text",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    verbose = False
    # torch's threads would otherwise spin for milliseconds after each op, waiting for one another. When
    # another program takes a core, that makes loading tens of times slower. It is read as torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    # SIGTERM unwinds as Ctrl-C does, so that commands clean up after either.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = parse(words, take_keys())
        verbose = args.verbose
        configure_logging(verbose)
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (HalfbyteError, OSError) as error:
        if verbose:
            traceback.print_exc()
        print(f"halfbyte: error: {_describe(error)}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def parse(words: Sequence[str], keys: Mapping[str, str] | None = None) -> argparse.Namespace:
    """The command line wins over the environment's `keys`, which win over --config."""
    if words and words[0] in COMMANDS:
        name, *words = words
        parser = Parser(
            prog=f"halfbyte {name}", description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}."
        )
    elif words and not words[0].startswith("-"):
        raise UsageError(
            f"{words[0]!r} is not a command ({', '.join(COMMANDS)}); to serve a model, use --model MODEL"
        )
    else:
        name = "serve"
        listing = "\n".join(f"  {command:<12}{summary}" for command, summary in COMMANDS.items())
        parser = Parser(
            prog="halfbyte",
            usage="%(prog)s [options]\n       %(prog)s COMMAND [options]",
            description="Serve a language model through a chat page and an OpenAI-style API.",
            epilog=f"commands (each has its own --help):\n{listing}",
        )
        parser.add_argument("--version", action=PrintVersion)
        if "--version" in words:  # before the server's modules are imported
            parser.parse_args(["--version"])
    command = importlib.import_module(f"{__package__}.{name}")
    parser.add_argument("--verbose", action="store_true", help="log more, and show an error's traceback")
    command.add_arguments(parser)
    parser.set_defaults(run=command.run)
    args = parser.parse_args(words)
    typed = parser.typed(words) if "config" in args else {}
    if "config" in typed:
        from halfbyte.modules.cli.flags.config import apply_config  # it imports the server's flags

        apply_config(args, parser, typed)
    apply_keys(args, keys or {}, typed)
    return args


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
