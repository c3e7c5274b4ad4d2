"""The part of the Models tab that quantizes a model to fit in some memory."""

from html import escape

import gradio as gr

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.serving.memory_fit import FULL_BITS, MemoryFit
from halfbyte.modules.ui.formatting import size
from halfbyte.modules.ui.tabs.callbacks import Callbacks, Interaction, Updates, button, markup

START, RESUME = "Write a GGUF", "Resume"
EXPLANATION = "The matrices that matter most get the most bits."


class FitForm:
    def __init__(
        self, callbacks: Callbacks, model: gr.Dropdown, calibration: gr.Dropdown, jobs: gr.HTML
    ) -> None:
        """`jobs` sends "submit" when one ends."""
        self._model_jobs = callbacks.site.workspace.model_jobs
        memory = gr.Textbox(label="Fit in this much memory, in GiB", placeholder="Such as 6", max_lines=1)
        self._note = markup(_footnote(EXPLANATION), elem_id="fit")
        self._start = button(START)
        changes = [memory.change, model.change, jobs.submit]
        callbacks.on(
            changes, self._explain, [model, memory], [self._note, self._start], trigger_mode="always_last"
        )
        callbacks.on(self._start.click, self._fit, [model, memory, calibration])

    async def _explain(self, interaction: Interaction, name: str | None, gib: str | None) -> Updates:
        note, label = _footnote(EXPLANATION), START
        if name and gib:
            try:
                interaction.visitor.require_admin()
                fit = await self._model_jobs.plan_fit(name, gib)
            except HalfbyteError as error:
                note = _footnote(f"{error}.", "failure")
            else:
                is_unfinished = self._model_jobs.is_unfinished(fit)
                note = _footnote(_meaning(fit) + " An unfinished run of this is saved." * is_unfinished)
                label = RESUME if is_unfinished else START
        return {self._note: note, self._start: gr.update(value=label)}

    async def _fit(
        self, interaction: Interaction, name: str | None, gib: str | None, calibration: str
    ) -> None:
        interaction.visitor.require_admin()
        self._model_jobs.fit(await self._model_jobs.plan_fit(name or "", gib), calibration)
        interaction.notify("")  # the page then asks for the status, which has the job


def _meaning(fit: MemoryFit) -> str:
    bits = (
        f"{fit.bits:g} bits a weight"
        if fit.bits < FULL_BITS
        else f"{FULL_BITS} bits a weight, the most there is"
    )
    return (
        f"That allows {bits}: a file of about {size(fit.file_bytes)}, which leaves "
        f"{size(fit.entry.kv_cache_bytes)} for a context of {fit.entry.context_size:,} tokens."
    )


def _footnote(text: str, style: str = "quiet") -> str:
    return f'<p class="{style} footnote" aria-live="polite">{escape(text)}</p>'
