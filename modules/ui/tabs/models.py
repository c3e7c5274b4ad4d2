"""The Models tab: what is on disk, and the jobs that load, fetch and make models."""

from collections.abc import AsyncGenerator
from html import escape
from typing import Any

import gradio as gr

from halfbyte.kernels.host import available_memory
from halfbyte.modules.serving.catalog import CatalogEntry
from halfbyte.modules.ui.formatting import bar, size
from halfbyte.modules.ui.tabs.callbacks import (
    Callbacks,
    Interaction,
    Updates,
    button,
    dropdown,
    heading,
    widget,
)

# A dropdown shows None as blank, so "leave it to the loader" is the empty text.
BITS = [(f"{bits}-bit", bits) for bits in (8, 4, 3, 2)]
PRECISIONS = [("As stored", ""), *BITS, ("Unquantized", 0)]
GROUP_SIZES = [("Automatic", ""), *((str(size), size) for size in (32, 64, 128)), ("Per channel", -1)]
CALIBRATIONS = [("Built in, no download", ""), ("WikiText-2", "wikitext2"), ("C4", "c4")]
FORMATS = [
    ("Marlin", "marlin"),
    ("GPTQ", "gptq"),
    ("Float", "float"),
    ("FasterTransformer", "fastertransformer"),
]


class ModelsTab:
    def __init__(self, callbacks: Callbacks, tab: gr.Tab) -> None:
        self._engine = callbacks.site.workspace.engine
        self._models = callbacks.site.workspace.models
        work = self._model_jobs = callbacks.site.workspace.model_jobs
        heading(
            "Models", "Load one that is on this machine, download another, or make one smaller and faster."
        )
        jobs = widget("jobs", html_template="", elem_id="jobs")
        self.table = widget("choices", elem_id="models")
        with gr.Row(elem_classes="split"):
            with gr.Column(min_width=300):
                with gr.Column(elem_classes="card"):
                    heading("Download", "From the Hugging Face Hub. An interrupted download resumes.")
                    example = "ORG/NAME or ORG/NAME:BRANCH"
                    hub_id = gr.Textbox(label="Hugging Face id", placeholder=example, max_lines=1)
                    download = button("Download")
                with gr.Column(elem_classes="card"):
                    heading("Load with options", "They are remembered for each model.")
                    self.to_load = dropdown("Model to load")
                    self.choices = _loading_fields()
                    load = button("Load with these options")
            with gr.Column(min_width=300):
                with gr.Column(elem_classes="card"):
                    heading("Quantize", "GPTQ takes minutes to hours, and beats rounding while loading.")
                    self.to_quantize = dropdown("Model to quantize")
                    with gr.Row():
                        bits = dropdown("Bits", BITS, value=4, min_width=120)
                        group_size = dropdown("Group size", GROUP_SIZES, min_width=120)
                    calibration = dropdown("Calibration text", CALIBRATIONS)
                    quantize = button("Quantize")
                with gr.Column(elem_classes="card"):
                    heading("Convert", "Writes a copy in another format.")
                    with gr.Row():
                        self.to_convert = dropdown("Model to convert", scale=2)
                        target = dropdown("Format", FORMATS, min_width=120)
                    convert = button("Convert")

        on, fields = callbacks.on, list(self.choices.values())
        self._pickers = [self.to_load, self.to_quantize, self.to_convert]
        shown = [self.table, *self._pickers, *fields]
        on([tab.select, jobs.submit], self._refresh, self._pickers, shown, trigger_mode="always_last")
        on(self.table.select, self._load_or_unload, [], [self.table])
        on(self.to_load.select, lambda interaction, name: self._show_choices(name), [self.to_load], fields)
        on(load.click, self._load, [self.to_load, *fields])
        on([download.click, hub_id.submit], self._as_admin(lambda id: work.download(id or "")), [hub_id])
        on(quantize.click, self._as_admin(work.quantize), [self.to_quantize, bits, group_size, calibration])
        on(convert.click, self._as_admin(work.convert), [self.to_convert, target])

    async def _refresh(self, interaction: Interaction, *picked: str | None) -> AsyncGenerator[Updates, None]:
        folders, info = self._models.folders(), self._engine.info
        first = info.name if info and info.name in folders else next(iter(folders), None)
        updates: Updates = {self.table: self._table(interaction)}
        for picker, name in zip(self._pickers, picked, strict=True):
            kept: dict[str, Any] = {} if name in folders else {"value": first}
            updates[picker] = gr.update(choices=list(folders), **kept)
        if first and picked[0] not in folders:
            updates |= await self._show_choices(first)
        yield updates
        await self._models.catalog.inspect(folders.values())
        yield {self.table: self._table(interaction)}

    async def _show_choices(self, name: str) -> Updates:
        options = await self._models.options(name, log=False)
        values = {field: getattr(options, key) for key, field in self.choices.items()}
        return {field: "" if value is None else value for field, value in values.items()}

    def _as_admin(self, start: Any) -> Any:
        def handler(interaction: Interaction, *values: Any) -> None:
            interaction.visitor.require_admin()
            start(*values)
            interaction.notify("")  # the page then asks for the status, which has the job

        return handler

    def _load(self, interaction: Interaction, name: str, *values: Any) -> None:
        self._as_admin(self._model_jobs.load)(interaction, name, dict(zip(self.choices, values, strict=True)))

    async def _load_or_unload(self, interaction: Interaction) -> Updates:
        interaction.visitor.require_admin()
        if name := interaction.data["name"]:
            self._as_admin(self._model_jobs.load)(interaction, name)
            return {}
        await self._engine.unload()
        interaction.notify("Unloaded the model")
        return {self.table: self._table(interaction)}

    def _table(self, interaction: Interaction) -> str:
        free, folders = available_memory(), self._models.folders()
        rows = "".join(self._row(name, self._models.catalog.cached(folders[name]), free) for name in folders)
        labels = ("Model", "Family", "Format", "Bits", "On disk", f"Memory, of {size(free)} free", "")
        head = "".join(f"<th>{label}</th>" for label in labels)
        table = f'<table class="models"><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>'
        if not interaction.visitor.admin:
            note = 'Changing models needs the admin key. <a href="login?admin=1">Enter it</a>'
        else:
            note = f"{'From' if rows else 'There is no model yet in'} {escape(str(self._models.folder))}"
        return f'{table if rows else ""}<p class="quiet footnote">{note}</p>'

    def _row(self, name: str, entry: CatalogEntry | str | None, free: int) -> str:
        info, name_html = self._engine.info, escape(name)
        if info and info.name == name:
            badge = f'<small class="loaded">Loaded as {escape(info.summary)}</small>'
            action = 'data-name="">Unload'
        else:
            badge, action = "", f'data-name="{name_html}" aria-label="Load {name_html}">Load'
        if isinstance(entry, CatalogEntry):
            texts = entry.family, entry.format, f"{entry.bits}-bit", size(entry.size_bytes)
            short = entry.memory_bytes > free and not badge
            need = bar(entry.memory_bytes / max(free, 1)) + size(entry.memory_bytes) + ", too much" * short
            cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
            cells += f'<td class="need{" failure" * short}">{need}</td>'
        elif entry:
            cells = f'<td colspan="5" class="failure">{escape(entry)}</td>'
        else:
            cells = '<td colspan="5" class="quiet">Reading…</td>'
        cells += f'<td class="action"><button class="button" {action}</button></td>'
        return f'<tr><th scope="row">{name_html}{badge}</th>{cells}</tr>'


def _loading_fields() -> dict[str, Any]:
    """By the names of LoadOptions' fields."""
    blank: dict[str, Any] = {"placeholder": "Automatic", "max_lines": 1, "min_width": 90}
    with gr.Row():
        fields: dict[str, Any] = {
            "bits": dropdown("Precision", PRECISIONS, min_width=120),
            "group_size": dropdown(
                "Group size", GROUP_SIZES, min_width=120, allow_custom_value=True, filterable=True
            ),
        }
    with gr.Row():
        labels = {"context_size": "Context size", "threads": "Threads", "family": "Family"}
        return fields | {key: gr.Textbox(label=label, **blank) for key, label in labels.items()}
