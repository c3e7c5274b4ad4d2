"""Runs the API and the page behind the guard, on one socket, and the API alone on any others."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Sequence

import uvicorn
from starlette.types import Receive, Scope, Send

from halfbyte.modules.api.app import create_app
from halfbyte.modules.api.guard import Guard
from halfbyte.modules.api.limits import MAX_BODY_BYTES
from halfbyte.modules.api.metrics import Metrics
from halfbyte.modules.api.service import Service
from halfbyte.modules.api.sign_outs import SignOuts
from halfbyte.modules.api.throttle import Throttle
from halfbyte.modules.cli.flags.settings import Settings
from halfbyte.modules.cli.listener import local_url
from halfbyte.modules.engine.process.lanes import SWITCH_SECONDS
from halfbyte.modules.serving.models import ModelManager
from halfbyte.modules.ui.gateway import mount

GRACE_SECONDS = 1  # for open responses to end, once the engine has closed


@contextlib.asynccontextmanager
async def serve_web(
    models: ModelManager, settings: Settings, listeners: Sequence[socket.socket]
) -> AsyncIterator[None]:
    """The API answers at once; the block is entered when the page is up too. Leaving closes the engine."""
    sys.setswitchinterval(SWITCH_SECONDS)
    engine = models.engine
    service, metrics = Service(models, settings.ui.user_data), Metrics(engine)
    app = create_app(service, metrics)
    pages = None
    if settings.web_ui:
        pages = mount(app, models, settings.ui, local_url(listeners[0]))
    shared = SignOuts(settings.ui.user_data), Throttle()
    everything = Guard(app, settings.access, "/" if pages else "/docs", *shared)
    keys_alone = dataclasses.replace(settings.access, accounts={})
    api_alone = {
        listener.getsockname()[1]: Guard(create_app(service, metrics), keys_alone, "/docs", *shared)
        for listener in listeners[1:]
    }

    async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
        port = (scope.get("server") or (None, None))[1]
        await api_alone.get(port, everything)(scope, receive, send)

    server = _Server(
        uvicorn.Config(
            by_port,
            log_config=None,
            access_log=False,
            ws_max_size=MAX_BODY_BYTES,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
    )
    async with contextlib.AsyncExitStack() as stack:
        serving = asyncio.create_task(server.serve(list(listeners)))
        try:
            if pages:
                await stack.enter_async_context(pages)
            gc.freeze()  # a full collection would otherwise walk all of Gradio in mid-request
            yield
        finally:
            # With the engine gone first, each open stream ends with an error that its client can read.
            await engine.close()
            # uvicorn logs a traceback for every request that outlasts the grace.
            logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
            server.should_exit = True
            await serving


class _Server(uvicorn.Server):
    """uvicorn's server, without its signal handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, since it also has a model's loading to stop."""
        yield
