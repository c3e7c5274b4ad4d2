"""The default command: loads a model in the engine's process, and serves it until a signal comes."""

import argparse
import asyncio
import contextlib
import dataclasses
import importlib
import logging
import signal
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.names import pick, some_names
from halfbyte.modules.cli.flags.settings import (
    STREAMING_PORT,
    Settings,
    add_server_arguments,
    is_loopback,
    server_settings,
)
from halfbyte.modules.cli.listener import ListenError, local_url, open_listener
from halfbyte.modules.cli.ranks import run_as_rank
from halfbyte.modules.engine.cache.disk.folder import FOLDER_NAME, held_bytes, make_private
from halfbyte.modules.engine.errors import EngineUnavailable, LoadFailed, LoadInterrupted
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager, refuse_bad_ggufs
from halfbyte.modules.ui.formatting import size

if TYPE_CHECKING:
    from halfbyte.modules.model.parallel.torchrun import TorchrunJob

logger = logging.getLogger(__name__)

FIRST_MODEL = "--model HuggingFaceTB/SmolLM2-360M-Instruct --gptq-bits 4"
FAULT_NOTICE_SECONDS = 5  # for so long, requests are told why a job has failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)


def run(args: argparse.Namespace) -> None:
    settings = server_settings(args)

    def lead(loading: LoadOptions, job: "TorchrunJob | None") -> None:
        with contextlib.ExitStack() as stack:
            listeners = _listen(settings, stack)
            warn_if_exposed(settings)
            check_prompt_cache(settings)
            asyncio.run(_serve_until_signal(dataclasses.replace(settings, loading=loading), listeners, job))

    run_as_rank(settings.loading, lead)


def choose_model(options: LoadOptions) -> LoadOptions | None:
    """The model that was named, or else the only one in the model folders, in its default quantization.

    Embedders and rerankers do not count beside a chat model.
    """
    if options.model:
        return options
    own = [model for model in local_models(options.model_dirs, stores=()) if not model.problem]
    own = [model for model in own if model.task == "generate"] or own
    if len({(model.root, model.group or model.name) for model in own}) == 1:
        with contextlib.suppress(LoadError):  # the folder's GGUFs are of several models
            if only := pick(own, own[0].group, None, options.bits):
                logger.info("Serving %s, the only model in %s", only.name, only.root)
                return dataclasses.replace(options, model=only.name)
    if models := [model for model in local_models(options.model_dirs) if not model.problem]:
        logger.warning(
            "No model is loaded; choose one in the page, in a request or with --model: %s", some_names(models)
        )
    else:
        logger.warning(
            "%s holds no model; download one in the page, or start again with %s",
            options.model_dir,
            FIRST_MODEL,
        )
    return None


def _listen(settings: Settings, stack: contextlib.ExitStack) -> list[socket.socket]:
    """The page's port, and then those of the API alone."""
    listeners = [stack.enter_context(open_listener(settings.host, settings.port))]

    def add(port: int, flag: str) -> None:
        if all(listener.getsockname()[1] != port for listener in listeners):
            listeners.append(stack.enter_context(open_listener(settings.host, port, flag)))

    if settings.api_port is not None:
        add(settings.api_port, "--api-port")
        named = settings.streaming_port
        try:
            add(STREAMING_PORT if named is None else named, "--api-streaming-port")
        except ListenError as error:
            if named is not None:
                raise
            logger.warning("The legacy WebSocket is only on the API's port: %s", error)
    return listeners


def warn_if_exposed(settings: Settings) -> None:
    access = settings.access
    # Accounts guard the page's port alone.
    is_open = access.is_open or (access.api_key is None and settings.api_port is not None)
    if is_open and not is_loopback(settings.host):
        logger.warning(
            "Listening on %s with no key: anyone who can reach this machine can use the model; add --api-key",
            settings.host,
        )
    if is_open and "*" in access.origins | access.hosts:
        logger.warning("With * allowed and no key, any web page can use the model; add --api-key")


def check_prompt_cache(settings: Settings) -> None:
    """A start without the flag deletes nothing, since another server may be using the folder."""
    folder = settings.ui.user_data / FOLDER_NAME
    if settings.loading.prompt_cache:
        make_private(folder)
        if settings.ui.multi_user:
            logger.warning("--multi-user saves no chats, but --prompt-cache keeps their text in %s", folder)
    elif held := held_bytes(folder):
        logger.info("The prompt cache is off, but %s still holds %s; you may delete it", folder, size(held))


async def _serve_until_signal(
    settings: Settings, listeners: Sequence[socket.socket], job: "TorchrunJob | None"
) -> None:
    """SIGTERM lets open requests finish. Ctrl-C, or a second signal, does not."""
    signals: asyncio.Queue[int | None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    engine = EngineClient(settings.idle_seconds, settings.max_models)
    serving = asyncio.create_task(_serve(engine, settings, listeners))
    serving.add_done_callback(lambda _: signals.put_nowait(None))
    failing = asyncio.create_task(_fail_with(job, engine))
    failing.add_done_callback(lambda _: signals.put_nowait(None))
    if await signals.get() == signal.SIGTERM:
        if engine.open_requests:
            logger.info("Finishing open requests (%d); a second signal ends them", engine.open_requests)
        draining = asyncio.create_task(engine.pool.drain())
        draining.add_done_callback(lambda _: signals.put_nowait(None))
        await signals.get()
    # Cancelled only once, so that another signal cannot cut the cleaning up short.
    serving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await serving
    if not failing.cancel():
        failing.result()


async def _fail_with(job: "TorchrunJob | None", engine: EngineClient) -> None:
    """A rank that torchrun started cannot be replaced from here, so its loss ends the server."""
    if job is None:
        return await asyncio.Future()
    while not job.heartbeat.loss:
        await asyncio.sleep(0.25)
    fault = f"{job.heartbeat.loss}; start torchrun again on every machine"
    logger.error("%s", fault)
    await engine.close(fault)
    await asyncio.sleep(FAULT_NOTICE_SECONDS)
    raise EngineUnavailable(fault)


async def _serve(engine: EngineClient, settings: Settings, listeners: Sequence[socket.socket]) -> None:
    models = ModelManager(engine, settings.loading, settings.ui.user_data)
    chosen = choose_model(settings.loading)
    options = models.startup_options(chosen.model) if chosen else None
    # A model that nobody named must not take down the page, where it can be replaced or deleted.
    is_required = bool(settings.loading.model) or not settings.web_ui
    if options and is_required:
        refuse_bad_ggufs(options)
    loading = asyncio.create_task(models.load(options)) if options else None
    try:
        # The worker is already importing torch while this process imports its web libraries.
        web = await asyncio.to_thread(importlib.import_module, "halfbyte.modules.cli.web")
        async with web.serve_web(models, settings, listeners):
            if loading:
                try:
                    await loading
                except LoadInterrupted:  # someone has already asked for another
                    pass
                except LoadFailed as error:
                    if is_required:
                        raise
                    logger.error("%s. No model is loaded; see the page's Models tab", error)
            urls = [local_url(listener) + settings.subpath for listener in listeners]
            if settings.web_ui:
                print(f"Chat: {urls[0]}")
            print("API:  " + " and ".join(f"{url}/v1" for url in urls[:2]), flush=True)
            await asyncio.Future()
    finally:
        if loading:
            loading.cancel()
            await asyncio.gather(loading, return_exceptions=True)
        await engine.close()
