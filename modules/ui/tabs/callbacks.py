"""Connects Gradio's events to plain methods, and holds the pieces that the tabs share."""

import asyncio
import contextlib
import functools
import inspect
import json
import sqlite3
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import gradio as gr
from gradio.events import Dependency

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.ui.visitor import Site, Visitor

Updates = dict[Any, Any]  # component -> its new value or properties


def script(module: str, call: str) -> str:
    """JavaScript that calls a function of static/js/MODULE.js."""
    return f"import(new URL('ui/static/js/{module}.js', document.baseURI)).then(module => module.{call})"


def importing(kind: str) -> str:
    """JavaScript that imports the files that the user picks, and gives the handler the last one's name."""
    return "() => " + script("files", f"importFiles('{kind}')")


def exporting(kind: str) -> str:
    return "name => " + script("files", f"exportFile('{kind}', name)")


def confirming_deletion(kind: str) -> str:
    """JavaScript that gives the handler the name, or the empty text if the user declines."""
    return f"name => confirm(`Delete the {kind} ${{name}}?`) ? name : ''"


def widget(module: str, value: str = "", **options: Any) -> gr.HTML:
    """A component that a script of ours brings to life."""
    call = script(module, "mount(element, trigger, props, watch)")
    return gr.HTML(value, js_on_load=call, apply_default_css=False, **options)


def markup(value: str = "", **options: Any) -> gr.HTML:
    return gr.HTML(value, js_on_load=None, apply_default_css=False, **options)


def heading(title: str, explanation: str = "") -> gr.HTML:
    return markup(f'<div class="heading"><h2>{escape(title)}</h2><p>{escape(explanation)}</p></div>')


def button(label: str, **options: Any) -> gr.Button:
    return gr.Button(label, size="md", scale=0, min_width=0, **options)


def title_row(title: str, explanation: str, *labels: str) -> list[gr.Button]:
    """A tab's heading, with buttons beside it."""
    with gr.Row(elem_classes="titled"):
        heading(title, explanation)
        return [button(label) for label in labels]


def dropdown(label: str, choices: Sequence[Any] = (), **options: Any) -> gr.Dropdown:
    options.setdefault("filterable", False)
    return gr.Dropdown(list(choices), label=label, interactive=True, **options)


@dataclass(slots=True)
class Interaction:
    """One event from a browser: who sent it, its data, and the notice that goes back."""

    visitor: Visitor
    data: Any  # what a widget's script sent with its event
    notice: dict[str, Any] = field(default_factory=dict)

    def notify(self, text: str, *, failed: bool = False) -> None:
        self.notice = {"text": text, "failed": failed, "time": time.time()}


class Callbacks:
    """Registers handlers for Gradio's events.

    A handler takes an Interaction and the inputs' values, and returns or yields Updates. They keep nothing
    in Gradio's sessions, so a tab outlives a restart.
    """

    def __init__(self, site: Site) -> None:
        self.site = site
        self._notice = widget("notices", "{}", html_template="", elem_id="notices")

    def on(
        self,
        triggers: Any,
        handler: Callable[..., Any],
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
        **options: Any,
    ) -> Any:
        """The handler runs on the engine's loop. Given what `on` returned, it runs after that handler."""

        async def steps(interaction: Interaction, values: Sequence[Any]) -> AsyncGenerator[Updates, None]:
            result = handler(interaction, *values)
            if isinstance(result, AsyncGenerator):
                async with contextlib.aclosing(result):
                    async for updates in result:
                        yield updates
            else:
                outcome: Any = await result if inspect.isawaitable(result) else result
                yield outcome or {}

        async def respond(
            request: gr.Request, event: gr.EventData, *values: Any
        ) -> AsyncGenerator[Any, None]:
            assert request.request is not None
            interaction = Interaction(self.site.visitor(request.request), event._data)
            try:
                async with contextlib.aclosing(steps(interaction, values)) as results:
                    async for updates in results:
                        yield self._with_notice(interaction, updates)
            except (HalfbyteError, OSError, sqlite3.Error) as error:
                interaction.notify(str(error), failed=True)
                yield self._with_notice(interaction, {})

        # Gradio would check a dropdown's value against choices that it forgets at a restart.
        options = {"preprocess": False, "show_progress": "hidden", "api_visibility": "private", **options}
        listen = triggers.then if isinstance(triggers, Dependency) else functools.partial(gr.on, triggers)
        return listen(respond, list(inputs), [*outputs, self._notice], **options)

    def in_thread(self, triggers: Any, handler: Callable[..., Any], *values: Any, **options: Any) -> Any:
        """Like `on`, for a handler that uses the database or the documents."""
        return self.on(triggers, functools.partial(asyncio.to_thread, handler), *values, **options)

    def in_browser(
        self, trigger: Any, function: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()
    ) -> None:
        trigger(None, list(inputs), list(outputs), js=function, api_visibility="private")

    def _with_notice(self, interaction: Interaction, updates: Updates) -> Updates:
        return updates | {self._notice: json.dumps(interaction.notice) if interaction.notice else gr.skip()}
