"""The Models tab: what is on disk, and the jobs that load, fetch, make and delete models."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from halfbyte.kernels.host import available_memory
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.local.damage import find_damage
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.names import held
from halfbyte.modules.serving.catalog import CatalogEntry
from halfbyte.modules.serving.models import FIXED_BY_GGUF
from halfbyte.modules.ui.tabs.callbacks import (
    Callbacks,
    Interaction,
    Updates,
    button,
    dropdown,
    heading,
    markup,
    widget,
)
from halfbyte.modules.ui.tabs.fit_form import FitForm
from halfbyte.modules.ui.tabs.model_tables import model_row, models_table, offers_table

# A dropdown shows None as blank, so "leave it to the loader" is the empty text.
BITS = [(f"{bits}-bit", bits) for bits in (8, 4, 3, 2)]
PRECISIONS = [("As stored", ""), *BITS, ("Unquantized", 0)]
KV_PRECISIONS = [("Automatic", ""), ("16-bit", 16), ("8-bit", 8)]
GROUP_SIZES = [("Automatic", ""), *((str(size), size) for size in (32, 64, 128)), ("Per channel", -1)]
CALIBRATIONS = [("Built in, no download", ""), ("WikiText-2", "wikitext2"), ("C4", "c4")]
FORMATS = {
    "marlin": "Marlin",
    "gptq": "GPTQ",
    "float": "Float",
    "gguf": "GGUF",
    "fastertransformer": "FasterTransformer",
}
GGUF_NOTE = "A GGUF runs as it is stored. For another precision, download another quantization."
LAYERS_NAMED = re.compile(r" \([^()]*\)$")  # at the end of a reason that Marlin cannot hold a model
READ_TOGETHER = 24  # models for one run of `inspect`, which takes seconds to start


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
                    heading(
                        "Download",
                        "From the Hugging Face Hub. A repository of GGUFs shows its choices first.",
                    )
                    example = "ORG/NAME, ORG/NAME:Q4_K_M or an address"
                    hub_id = gr.Textbox(label="Hugging Face id", placeholder=example, max_lines=1)
                    download = button("Download")
                    self.offers = widget("choices", elem_id="offers")
                with gr.Column(elem_classes="card"):
                    heading("Load with options", "They are remembered for each model.")
                    self.to_load = dropdown("Model to load")
                    self.choices = _loading_fields()
                    self.note = markup(f'<p class="quiet footnote">{GGUF_NOTE}</p>', visible=False)
                    load = button("Load with these options")
            with gr.Column(min_width=300):
                with gr.Column(elem_classes="card"):
                    heading("Quantize", "It takes minutes to hours, and beats rounding while loading.")
                    with gr.Row():
                        self.to_quantize = dropdown("Model to quantize", min_width=200)
                        calibration = dropdown("Calibration text", CALIBRATIONS, min_width=200)
                    FitForm(callbacks, self.to_quantize, calibration, jobs)
                    markup('<p class="quiet footnote or">Or choose the bits, and write a folder</p>')
                    with gr.Row():
                        bits = dropdown("Bits", BITS, value=4, min_width=120)
                        group_size = dropdown("Group size", GROUP_SIZES, min_width=120)
                        packing = dropdown("Write as", _formats("gptq", "marlin"), min_width=120)
                    quantize = button("Quantize")
                with gr.Column(elem_classes="card"):
                    heading("Convert", "Writes a copy in another format.")
                    with gr.Row():
                        self.to_convert = dropdown("Model to convert", scale=2)
                        self.target = dropdown("Format", _formats("float"), min_width=120)
                    self.obstacles = markup(visible=False)
                    convert = button("Convert")

        on, fields = callbacks.on, list(self.choices.values())
        self._pickers = [self.to_load, self.to_quantize, self.to_convert]
        shown = [self.table, self.offers, *self._pickers, *fields]
        on([tab.select, jobs.submit], self._refresh, self._pickers, shown, trigger_mode="always_last")
        on([tab.select, jobs.submit], self._read, [], [self.table], trigger_mode="always_last")
        on(self.table.select, self._act_on_row, [], [self.table])
        latest = {"trigger_mode": "always_last"}
        on(self.to_load.change, self._fit_choices, [self.to_load], [self.note, *fields], **latest)
        # Reading a model takes seconds, by when another may have been picked.
        described = on(self.to_convert.change, self._describe, [self.to_convert], **latest)
        formats = [self.target, self.obstacles]
        for trigger in (self.to_convert.change, described):
            on(trigger, self._fit_formats, [self.to_convert], formats, **latest)
        on(jobs.select, self._replace)
        on(self.offers.select, self._download_offer)
        on(load.click, self._load, [self.to_load, *fields])
        on([download.click, hub_id.submit], self._as_admin(lambda id: work.download(id or "")), [hub_id])
        scheme = [bits, group_size, calibration, packing]
        on(quantize.click, self._as_admin(work.quantize), [self.to_quantize, *scheme])
        on(convert.click, self._as_admin(work.convert), [self.to_convert, self.target])

    async def _refresh(self, interaction: Interaction, *picked: str | None) -> Updates:
        models, info = await asyncio.to_thread(self._models.listing), self._engine.info
        names = [name for name, model in models.items() if not model.problem]
        names.sort(key=lambda name: models[name].task != "generate")
        updates: Updates = {}
        for picker, name in zip(self._pickers, picked, strict=True):
            choices = [
                each for each in names if picker is not self.to_quantize or not models[each].is_quantized_gguf
            ]
            first = info.name if info and info.name in choices else next(iter(choices), None)
            kept: dict[str, Any] = {} if name in choices else {"value": first}
            updates[picker] = gr.update(choices=choices, **kept)
            if picker is self.to_load and first and kept:
                updates |= await self._saved_choices(models[first])
        offers = await asyncio.to_thread(self._offers, interaction, models)
        return updates | {self.table: self._table(interaction, models), self.offers: offers}

    async def _read(self, interaction: Interaction) -> AsyncGenerator[Updates, None]:
        """Fills in the table. It runs apart from `_refresh`, which many unread models must not hold up."""
        catalog, models = self._models.catalog, await asyncio.to_thread(self._models.listing)
        unread = [
            model.path for model in models.values() if not (model.problem or catalog.cached(model.path))
        ]
        yield {}  # Gradio empties the outputs of a handler that yields nothing
        for start in range(0, len(unread), READ_TOGETHER):
            await catalog.inspect(unread[start : start + READ_TOGETHER])
            yield {self.table: self._table(interaction, await asyncio.to_thread(self._models.listing))}

    async def _fit_choices(self, interaction: Interaction, name: str | None) -> Updates:
        """Shows a model's options. Those that choose among a folder's files give way to a note for a GGUF."""
        if not (model := await self._picked(name)):
            return {}
        values = await self._saved_choices(model)
        updates: Updates = {self.note: gr.update(visible=model.is_quantized_gguf)}
        for key, field in self.choices.items():
            updates[field] = gr.update(value=values[field], interactive=not _is_fixed(model, key))
        return updates

    async def _saved_choices(self, model: LocalModel) -> Updates:
        options = await self._models.options(model.name, log=False)
        values = {key: None if _is_fixed(model, key) else getattr(options, key) for key in self.choices}
        return {self.choices[key]: "" if value is None else value for key, value in values.items()}

    async def _describe(self, interaction: Interaction, name: str | None) -> None:
        if model := await self._picked(name):
            await self._models.catalog.describe(model.path)

    async def _fit_formats(self, interaction: Interaction, name: str | None) -> Updates:
        """Offers the formats that can hold the model. Until it has been read, that is Float alone."""
        model = await self._picked(name)
        return self._show_formats(self._models.catalog.cached(model.path) if model else None)

    def _show_formats(self, entry: CatalogEntry | str | None) -> Updates:
        targets, note = ["float"], ""
        if isinstance(entry, CatalogEntry):
            targets = entry.targets
            if "marlin" not in targets:
                reasons = "; ".join(LAYERS_NAMED.sub("", each) for each in entry.marlin_obstacles)
                note = f'<p class="quiet footnote">Marlin cannot hold it: {escape(reasons)}.</p>'
        return {
            self.target: gr.update(choices=_formats(*targets), value=targets[0]),
            self.obstacles: gr.update(value=note, visible=bool(note)),
        }

    async def _picked(self, name: str | None) -> LocalModel | None:
        model = (await asyncio.to_thread(self._models.listing, recent=True)).get(name or "")
        return None if model is None or model.problem else model

    def _as_admin(self, start: Any) -> Any:
        def handler(interaction: Interaction, *values: Any) -> None:
            interaction.visitor.require_admin()
            start(*values)
            interaction.notify("")  # the page then asks for the status, which has the job

        return handler

    def _load(self, interaction: Interaction, name: str, *values: Any) -> None:
        self._as_admin(self._model_jobs.load)(interaction, name, dict(zip(self.choices, values, strict=True)))

    def _download_offer(self, interaction: Interaction) -> None:
        self._as_admin(self._model_jobs.download)(interaction, str(interaction.data["name"]), True)

    def _replace(self, interaction: Interaction) -> None:
        interaction.visitor.require_may_delete_models()
        self._as_admin(self._model_jobs.download)(interaction, str(interaction.data["name"]), True, True)

    async def _act_on_row(self, interaction: Interaction) -> Updates:
        interaction.visitor.require_admin()
        name = str(interaction.data["name"])
        match interaction.data.get("action"):
            case "unload":
                await self._engine.unload(name)
                interaction.notify(f"Unloaded {name}")
            case "use":
                self._engine.pool.make_default(name)
                interaction.notify(f"The chat now uses {name}")
            case "delete":
                interaction.visitor.require_may_delete_models()
                self._as_admin(self._model_jobs.delete)(interaction, name)
                return {}
            case _:
                self._as_admin(self._model_jobs.load)(interaction, name)
                return {}
        return {self.table: self._table(interaction, await asyncio.to_thread(self._models.listing))}

    def _table(self, interaction: Interaction, models: dict[str, LocalModel]) -> str:
        free, residency, catalog = available_memory(), self._engine.pool.residency, self._models.catalog
        is_admin, folders = interaction.visitor.admin, self._models.folders
        own, rows = Path(os.path.abspath(self._models.folder)), []
        for model in models.values():
            may_delete = interaction.visitor.may_delete_models and model.root == own and not model.store
            origin = self._origin(model, is_admin)
            entry, pooled = catalog.cached(model.path), residency.named(model.name)
            rows.append(
                model_row(model, origin, entry, pooled, pooled is residency.default, free, may_delete)
            )
        if not is_admin:
            note = 'Changing models needs the admin key. <a href="login?admin=1">Enter it</a>'
        elif any(model.store for model in models.values()) or len(folders) > 1:
            note = f"Downloads and copies go to {escape(str(folders[0]))}. Every other folder is only read."
        else:
            note = f"{'From' if rows else 'There is no model yet in'} {escape(str(folders[0]))}"
        return f'{models_table(rows, free)}<p class="quiet footnote">{note}</p>'

    def _origin(self, model: LocalModel, is_admin: bool) -> str | None:
        """The program or the folder that has it, unless that is the first model folder."""
        if model.store:
            return f"From {model.store}"
        folder = model.root or model.path.parent
        return f"In {folder}" if is_admin and folder != self._models.folder else None

    def _offers(self, interaction: Interaction, models: dict[str, LocalModel]) -> str:
        if not (offered := self._model_jobs.offered) or not interaction.visitor.admin:
            return ""
        local, here = list(models.values()), set()
        for offer in offered.offers:
            found = (hub := HubModel.parse(offer.model, needs_owner=False)) and held(local, hub)
            if found and bool(found.gguf) == (offer.format == "gguf") and not find_damage(found.path):
                here.add(offer.model)
        return offers_table(offered, here, available_memory())


def _is_fixed(model: LocalModel, option: str) -> bool:
    return model.is_quantized_gguf and option in FIXED_BY_GGUF


def _formats(*names: str) -> list[tuple[str, str]]:
    return [(FORMATS[name], name) for name in names]


def _loading_fields() -> dict[str, Any]:
    """By the names of LoadOptions' fields."""
    blank: dict[str, Any] = {"placeholder": "Automatic", "max_lines": 1, "min_width": 90}
    with gr.Row():
        fields: dict[str, Any] = {
            "bits": dropdown("Precision", PRECISIONS, min_width=120),
            "group_size": dropdown(
                "Group size", GROUP_SIZES, min_width=120, allow_custom_value=True, filterable=True
            ),
            "kv_bits": dropdown("KV cache", KV_PRECISIONS, min_width=120),
        }
    with gr.Row():
        labels = {"context_size": "Context size", "threads": "Threads", "family": "Family"}
        fields |= {key: gr.Textbox(label=label, **blank) for key, label in labels.items()}
    return fields | {"cpu_moe": gr.Checkbox(label="Keep experts off the GPU", interactive=True)}
