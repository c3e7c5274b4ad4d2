"""The Compare tab: two models on one prompt, and the speed of recent generations."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from html import escape
from typing import Any

import gradio as gr

from halfbyte.loaders.sources.local.adapters import is_copy_of
from halfbyte.modules.chat.compare import Comparison, Side, first_divergence
from halfbyte.modules.chat.token_probabilities import TokenChoice
from halfbyte.modules.engine.request import Chat, Message
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.serving.adapters import base_of
from halfbyte.modules.ui.formatting import bar, percent, size
from halfbyte.modules.ui.tabs.callbacks import (
    Callbacks,
    Interaction,
    Updates,
    button,
    dropdown,
    heading,
    markup,
    script,
)
from halfbyte.modules.ui.tabs.models import PRECISIONS
from halfbyte.modules.ui.tabs.plot import speed_plot

UPDATE_SECONDS = 0.4  # each update goes through Gradio, and takes time from the model that is measured
AS_SAVED = "saved"  # the precision that the model gets when it is loaded by name
SIDE_PRECISIONS = [("As saved", AS_SAVED), *PRECISIONS]
EXAMPLE = "Explain why the sky is blue."
KINDS = [("A chat turn", "chat"), ("Text to continue", "text")]
LENGTHS = [(f"{count} tokens", count) for count in (32, 128, 512)]


class CompareTab:
    def __init__(self, callbacks: Callbacks, tab: gr.Tab) -> None:
        self._workspace = callbacks.site.workspace
        self._stream = callbacks.site.settings.stream
        self._running: dict[str, Comparison] = {}  # by owner
        heading("Compare", "Both models always take their likeliest token, so any difference is their own.")
        self.models, self.precisions = [], []
        with gr.Column(elem_classes="card"):
            with gr.Row():
                for letter, bits in (("A", AS_SAVED), ("B", 4)):
                    with gr.Column(min_width=280), gr.Row():
                        self.models.append(dropdown(f"Model {letter}", scale=2, min_width=150))
                        self.precisions.append(
                            dropdown(f"Precision {letter}", SIDE_PRECISIONS, value=bits, min_width=110)
                        )
            prompt = gr.Textbox(EXAMPLE, label="Prompt", lines=2, max_lines=8, elem_id="compare-prompt")
            with gr.Row(elem_classes="ending"):
                kind = dropdown("Send it as", KINDS, min_width=140)
                length = dropdown("Longest reply", LENGTHS, value=128, min_width=120)
                start, stop = button("Compare", variant="primary"), button("Stop", elem_classes="stops")
        self.result = markup(elem_id="comparison")
        with gr.Column(elem_classes="card"):
            heading("Speed against context length", "Decoding speed of your recent replies, one dot each.")
            self.plot = markup()

        on = callbacks.on
        callbacks.in_thread(
            tab.select, self._refresh, self.models, [*self.models, *self.precisions, self.plot]
        )
        callbacks.in_thread(
            [picker.select for picker in self.models], self._fit_precisions, self.models, self.precisions
        )
        with_draft = f"text => {script('compare_prompt', 'withDraft(text)')}"
        callbacks.in_browser(tab.select, with_draft, [prompt], [prompt])
        inputs = [prompt, kind, length, *self.models, *self.precisions]
        on(start.click, self._compare, inputs, [self.result, self.plot])
        on(stop.click, self._stop)

    def _refresh(self, interaction: Interaction, *picked: str | None) -> Updates:
        names, info = self._workspace.models.names(), self._workspace.engine.info
        first = info.name if info and info.name in names else next(iter(names), None)
        names += self._workspace.models.adapters()
        picked = tuple(name if name in names else first for name in picked)
        updates: Updates = {self.plot: speed_plot(interaction.visitor.account.speeds())}
        for picker, name in zip(self.models, picked, strict=True):
            updates[picker] = gr.update(choices=names, value=name)
        return updates | self._fit_precisions(interaction, *picked)

    def _fit_precisions(self, interaction: Interaction, *picked: str | None) -> Updates:
        """A quantized GGUF runs only as it is stored, and an adapter has its base's precision."""
        models = self._workspace.models.listing(recent=True)
        fixed = [name in models and models[name].is_quantized_gguf for name in map(str, picked)]
        updates: Updates = {
            field: gr.update(value="", interactive=False) if is_fixed else gr.update(interactive=True)
            for field, is_fixed in zip(self.precisions, fixed, strict=True)
        }
        adapters = self._workspace.models.adapters(recent=True)
        for field, name in zip(self.precisions, picked, strict=True):
            if name in adapters:
                updates[field] = gr.update(value=AS_SAVED, interactive=False)
        return updates

    async def _compare(
        self, interaction: Interaction, text: str, kind: str, length: int, *picked: Any
    ) -> AsyncGenerator[Updates, None]:
        interaction.visitor.require_admin()
        if not (text or "").strip():
            raise ActionError("Type a prompt first")
        first, second = zip(picked[:2], picked[2:], strict=True)
        sides = [await self._side(first, second), await self._side(second, first)]
        prompt = Chat((Message("user", text),)) if kind == "chat" else text
        account, shown = interaction.visitor.account, None
        self._stop(interaction)
        comparison = Comparison(sides, prompt, length, self._workspace.engine, account)
        self._running[account.history.owner] = comparison
        try:
            while not await comparison.wait(0 if shown is None else UPDATE_SECONDS):
                # Gradio notices a closed tab only at a yield, so there is one even with nothing new.
                before, shown = shown, _result(comparison, show_partial=self._stream)
                yield {} if shown == before else {self.result: shown}
        finally:
            comparison.stop()
        plot = speed_plot(await asyncio.to_thread(account.speeds))
        yield {self.result: _result(comparison, show_partial=True), self.plot: plot}

    async def _side(self, own: tuple[str, int | str], other: tuple[str, int | str]) -> Side:
        """Each is a name and a precision. An adapter that is set beside its base runs on that very model."""
        models, (name, precision) = self._workspace.models, own
        adapters = await asyncio.to_thread(models.adapters, recent=True)
        if adapter := adapters.get(name):
            base, stated = (
                await base_of(models, adapter, may_load=True),
                await asyncio.to_thread(adapter.stated_base),
            )
            if other[0] == base or (other[0] not in adapters and is_copy_of(other[0] or "", stated)):
                name, precision = other
            elif base:
                name = base
            else:
                raise ActionError(f"Load the model that {name} was trained on first")
        return Side(name, await models.options(name, _choices(precision)), adapter)

    def _stop(self, interaction: Interaction) -> None:
        if comparison := self._running.pop(interaction.visitor.account.history.owner, None):
            comparison.stop()


def _choices(precision: int | str) -> dict[str, Any]:
    """What a side's precision overrides of the model's saved options."""
    if precision == AS_SAVED:
        return {}
    if not precision:  # as stored, or unquantized: no group size applies
        return {"bits": None if precision == "" else precision, "group_size": None}
    return {"bits": precision}


def _result(comparison: Comparison, *, show_partial: bool) -> str:
    sides = comparison.sides
    replies = [
        side.choices if show_partial or (side.generation and side.generation.done) else [] for side in sides
    ]
    places = first_divergence(*replies)
    verdict = "Stopped." if comparison.stopped else ""
    if places:
        verdict = f"They agree for {places[0]} token{'s' * (places[0] != 1)}, and part at the marked one."
    elif not verdict and all(side.generation and side.generation.finished for side in sides):
        same = len({side.generation.text for side in sides if side.generation}) == 1
        verdict = "The replies are the same." if same else "They agree as far as the shorter reply goes."
    cards = map(_card, "AB", sides, replies, places or (None, None), [comparison.stopped] * 2)
    return f'<p class="verdict" role="status">{verdict}</p><div class="sides">{"".join(cards)}</div>'


def _card(letter: str, side: Side, reply: Sequence[TokenChoice], place: int | None, stopped: bool) -> str:
    summary = side.info.summary if side.info else ""
    if side.generation and side.generation.finished and side.info:
        timings = side.generation.finished.timings
        measured = {
            "tokens/s": f"{timings.predicted_per_second:.1f}",
            "first token": f"{timings.first_token_ms:.0f} ms",
            "weights a token": size(side.info.weight_bytes),
            "process": size(side.process_bytes) if side.process_bytes else "…",
        }
        numbers = "".join(f"<div><b>{value}</b>{label}</div>" for label, value in measured.items())
    else:
        numbers = ""
    if side.error:
        body = f'<p class="failure">{escape(side.error)}</p>'
    elif not reply:
        state = "Writing…" if side.generation else "Loading…" if side.begun else "Waiting its turn"
        body = f'<p class="quiet">{"No reply" if stopped else state}</p>'
    elif place is None:
        body = f'<p class="written">{_text(reply)}</p>'
    else:
        odds = "".join(
            f"<li><code>{escape(other.text.replace(chr(10), '↵'))}</code>"
            f"{bar(other.probability)}{percent(other.probability)}</li>"
            for other in reply[place].alternatives
        )
        body = (
            f'<p class="written"><span class="quiet">{_text(reply[:place])}</span>'
            f"<mark>{_text([reply[place]]) or '(end)'}</mark>{_text(reply[place + 1 :])}</p>"
            f'<h4>Its choices at the mark</h4><ul class="odds">{odds}</ul>'
        )
    name = f"{side.adapter.name} on {side.name}" if side.adapter else side.name
    title = f'<h3>{letter}: {escape(name)}</h3><p class="quiet">{escape(summary)}</p>'
    return f'<section class="card">{title}<div class="measured">{numbers}</div>{body}</section>'


def _text(choices: Sequence[TokenChoice]) -> str:
    return escape("".join(choice.text for choice in choices))
