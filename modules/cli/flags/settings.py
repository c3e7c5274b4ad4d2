"""The server's flags, and the one immutable value that they become."""

import argparse
import ipaddress
import math
from dataclasses import dataclass, replace

from halfbyte.modules.api.access import Access
from halfbyte.modules.cli.flags.access import access_settings, add_access_arguments
from halfbyte.modules.cli.flags.devices import parse_size
from halfbyte.modules.cli.flags.loading import (
    MODEL_HELP,
    add_loading_arguments,
    add_lora_argument,
    chosen_lora,
    load_options,
)
from halfbyte.modules.cli.flags.parser import Replaced, UsageError, add_config_argument, integer
from halfbyte.modules.cli.flags.ui import add_ui_arguments, ui_settings
from halfbyte.modules.engine.cache.disk.folder import FOLDER_NAME
from halfbyte.modules.model.options import DEFAULT_SPECULATION, LoadOptions, PromptCache
from halfbyte.modules.ui.options import UiSettings

PORT, API_PORT, STREAMING_PORT = 7860, 5000, 5005


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """All that the server's flags, environment and config file say."""

    loading: LoadOptions  # its `model` is empty if none was named
    host: str
    port: int  # 0 takes any free one
    api_port: int | None  # the API alone is here too
    streaming_port: int | None  # and here, where old clients expect its WebSocket; None tries the usual one
    idle_seconds: float | None
    max_models: int | None  # loaded at once; None is one chat model, one embedder and one reranker
    web_ui: bool
    ui: UiSettings
    access: Access

    @property
    def subpath(self) -> str:
        """Where a proxy serves this server: "" or a path such as "/llm"."""
        return self.access.subpath


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", help=f"{MODEL_HELP} (default: the local model, if there is only one)"
    )
    add_config_argument(parser)
    add_loading_arguments(parser)
    group = parser.add_argument_group("serving")
    group.add_argument(
        "--host",
        type=_address,
        metavar="H",
        help="the address; 0.0.0.0 accepts connections from other machines (default: 127.0.0.1)",
    )
    group.add_argument(
        "--port",
        type=integer(0, 65535),
        metavar="P",
        help=f"the port of the page and the API; 0 takes a free one (default: {PORT})",
    )
    group.add_argument("--listen", action="store_true", help="accept connections from other machines")
    group.add_argument("--listen-host", metavar="H", help="with --listen, the address (default: 0.0.0.0)")
    group.add_argument("--listen-port", type=integer(0, 65535), metavar="P", help="the same as --port")
    group.add_argument("--nowebui", action="store_true", help="serve the API alone")
    group.add_argument(
        "--api", action="store_true", help=f"serve the API on ports {API_PORT} and {STREAMING_PORT} too"
    )
    group.add_argument(
        "--api-port",
        "--api-blocking-port",
        type=integer(0, 65535),
        metavar="P",
        help=f"--api, with this port in place of {API_PORT}",
    )
    group.add_argument(
        "--api-streaming-port",
        type=integer(0, 65535),
        metavar="P",
        help=f"--api, with this port in place of {STREAMING_PORT}",
    )
    group.add_argument(
        "--idle-timeout",
        type=_minutes,
        default=0,
        metavar="MINUTES",
        help="unload the model after so long without a request; the next one loads it again (default: never)",
    )
    group.add_argument(
        "--max-models",
        type=integer(1),
        metavar="N",
        help="the most models that stay loaded (default: a chat model, an embedder and a reranker)",
    )
    group.add_argument(
        "--prompt-cache",
        type=parse_size,
        default=0,
        metavar="GIB",
        help="keep so much of prompts' KV cache in the user-data folder, to reuse after a restart "
        "(default: 0, which is off)",
    )
    group.add_argument(
        "--speculate",
        type=integer(0, 63),
        default=DEFAULT_SPECULATION,
        metavar="N",
        help="the most tokens guessed and checked in one step; 0 turns that off (default: %(default)s)",
    )
    group.add_argument(
        "--draft-model", metavar="MODEL", help="guess with this smaller model, beside prompt lookup"
    )
    add_lora_argument(group)
    group.add_argument(
        "--share", action=Replaced, const="--listen with --api-key, or a tunnel with --allow-host"
    )
    add_access_arguments(parser)
    add_ui_arguments(parser)


def server_settings(args: argparse.Namespace) -> Settings:
    try:
        return _settings(args)
    except UsageError as error:
        if args.config is None:
            raise
        raise UsageError(f"{error} (the keys of {args.config} count as flags)") from None


def _settings(args: argparse.Namespace) -> Settings:
    host, exposed = _host(args)
    if args.draft_model and not args.speculate:
        raise UsageError("--speculate 0 leaves --draft-model nothing to do; drop one of them")
    api_port = args.api_port
    if api_port is None and (args.api or args.api_streaming_port is not None):
        api_port = API_PORT
    cache_folder = args.user_data_dir.expanduser().absolute() / FOLDER_NAME
    return Settings(
        loading=replace(
            load_options(args),
            speculate=args.speculate,
            draft_model=args.draft_model or None,
            lora=chosen_lora(args),
            prompt_cache=PromptCache(cache_folder, args.prompt_cache) if args.prompt_cache else None,
        ),
        host=host,
        port=_port(args),
        api_port=api_port,
        streaming_port=args.api_streaming_port,
        idle_seconds=60 * args.idle_timeout or None,
        max_models=args.max_models,
        web_ui=not args.nowebui,
        ui=ui_settings(args),
        access=access_settings(args, args.host or args.listen_host, exposed),
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host(args: argparse.Namespace) -> tuple[str, bool]:
    """The address, and whether other machines are meant to connect."""
    if args.host is None:
        host = args.listen_host or ("0.0.0.0" if args.listen else "127.0.0.1")
        if not args.listen and not is_loopback(host):
            raise UsageError(
                f"--listen-host {host} opens the server to other machines; add --listen to allow it"
            )
        return host, args.listen
    if args.listen_host not in (None, args.host):
        raise UsageError(f"--host {args.host} contradicts --listen-host {args.listen_host}; drop one of them")
    if args.listen and is_loopback(args.host):
        raise UsageError(
            f"--host {args.host} keeps other machines out, which contradicts --listen; drop one of them"
        )
    return args.host, not is_loopback(args.host)


def _port(args: argparse.Namespace) -> int:
    ports = {args.port, args.listen_port} - {None}
    if len(ports) > 1:
        raise UsageError(f"--port {args.port} contradicts --listen-port {args.listen_port}; drop one of them")
    return ports.pop() if ports else PORT


def _address(text: str) -> str:
    if not text.strip():  # such as an unset shell variable, which must not open the server
        raise argparse.ArgumentTypeError("the address is empty; give one, or drop the flag")
    return text


def _minutes(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of minutes, not {text!r}")
