"""`halfbyte chat`: talks with a model in the terminal, with no server."""

import argparse
import asyncio
import logging
import re
import sys
from dataclasses import replace

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.cli.flags.loading import (
    MODEL_HELP,
    add_loading_arguments,
    add_lora_argument,
    chosen_lora,
    load_options,
)
from halfbyte.modules.cli.flags.parser import UsageError, add_config_argument, integer
from halfbyte.modules.cli.flags.ui import add_user_data_argument
from halfbyte.modules.cli.terminal.conversation import Conversation
from halfbyte.modules.cli.terminal.reading import BLOCK, enable_editing, read_message
from halfbyte.modules.cli.terminal.text import remark
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import SAMPLING_RANGES, Request, Sampling
from halfbyte.modules.library.text import decode
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.serving.models import ModelManager, refuse_bad_ggufs

HELP = f"""\
/new    start again
/retry  write another reply to the last message
/exit   leave, as Ctrl-D does
{BLOCK}     on a line of its own, begins and ends a message of several lines
Ctrl-C  stops a reply"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Piped input is one message, and its reply is all that is printed.\n\n{HELP}"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: the model's own)")
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy (default: the model's own, or else 1)"
    )
    parser.add_argument("--seed", type=integer(0), metavar="N", help="(default: a new one for each reply)")
    parser.add_argument(
        "--max-tokens",
        type=integer(1),
        metavar="N",
        help="the longest reply (default: what the context holds)",
    )
    add_lora_argument(parser)
    add_user_data_argument(parser)
    add_config_argument(parser)
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> int:
    flags, settings = replace(load_options(args), lora=chosen_lora(args)), _settings(args)
    if not flags.model:
        raise UsageError("MODEL is empty; halfbyte list shows the names")
    piped = None if sys.stdin.isatty() else _piped_message()
    if not args.verbose:  # the engine logs a line for each reply
        logging.getLogger("halfbyte").setLevel(logging.WARNING)
    engine = EngineClient()
    models = ModelManager(engine, flags, args.user_data_dir.expanduser())
    options = models.startup_options(flags.model)
    refuse_bad_ggufs(options)
    conversation = Conversation(engine, settings, args.system, is_interactive=piped is None)
    with asyncio.Runner() as runner:
        try:
            if piped is None:
                remark(f"Loading {options.model}")
            info = runner.run(models.load(options))
            if info.task != "generate":
                raise HalfbyteError(f"{info.name} is a model to {info.task} with, and cannot chat")
            if piped is not None:
                return 130 if runner.run(conversation.say(piped)).reason == "cancelled" else 0
            _converse(runner, conversation, info)
            return 0
        finally:
            runner.run(engine.close())


def _settings(args: argparse.Namespace) -> Request:
    """A request that lacks only its prompt."""
    given = {} if args.temperature is None else {"temperature": args.temperature}
    try:
        sampling = Sampling(**given, seed=args.seed)
        return Request(
            "", args.max_tokens, sampling, unset_samplers=frozenset(SAMPLING_RANGES.keys() - given)
        )
    except RequestError as error:
        raise UsageError(str(error)) from None


def _piped_message() -> str:
    try:
        text = decode(sys.stdin.buffer.read()).strip("\n")
    except ValueError as error:
        raise UsageError(f"standard input: {error}") from None
    if not text.strip():
        raise UsageError("standard input is empty, and no terminal; pipe a message in")
    return text


def _converse(runner: asyncio.Runner, conversation: Conversation, info: ModelInfo) -> None:
    remark(f"{info.name}: {info.summary}, context {info.context_size}. /help lists the commands.")
    enable_editing()
    while (message := read_message()) is not None and message not in ("/exit", "/quit", "/bye"):
        try:
            if message in ("/new", "/clear"):
                conversation.clear()
            elif message == "/retry":
                runner.run(conversation.retry())
            elif re.fullmatch(r"/([a-z]+|\?)", message):
                remark(HELP)
            elif message.strip():
                runner.run(conversation.say(message))
        except HalfbyteError as error:
            remark(f"error: {error}")
