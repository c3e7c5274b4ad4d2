"""Loading, downloading, quantizing, converting and deleting models, each as a job."""

import asyncio
import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.hub.offers import Offer
from halfbyte.loaders.sources.local.damage import find_damage
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.model import LocalModel, as_file_name
from halfbyte.loaders.sources.local.names import held
from halfbyte.loaders.sources.local.removal import remove_model, require_removable
from halfbyte.loaders.sources.quantizations import TAG
from halfbyte.modules.engine.cache.disk.folder import FOLDER_NAME, forget_deleted_models
from halfbyte.modules.library.document_folder import unique_name
from halfbyte.modules.library.documents import Document, number_field
from halfbyte.modules.library.errors import ActionError, NotFound
from halfbyte.modules.model.options import checked_kv_bits
from halfbyte.modules.serving.catalog import CatalogEntry
from halfbyte.modules.serving.jobs import Job, Jobs, run_command
from halfbyte.modules.serving.memory_fit import FULL_BITS, MemoryFit
from halfbyte.modules.serving.models import ModelManager
from halfbyte.modules.serving.page_advice import for_page

RECOMMENDED = "HuggingFaceTB/SmolLM2-360M-Instruct"
RECOMMENDED_BITS = 4


@dataclass(frozen=True, slots=True)
class RepositoryOffers:
    name: str
    offers: list[Offer]


class ModelJobs:
    """The jobs that the page starts. It can name only the models that the manager lists."""

    def __init__(self, models: ModelManager) -> None:
        self.jobs = Jobs()
        self.offered: RepositoryOffers | None = None  # of the last repository that left a choice to make
        self._models = models

    def load(self, name: str, choices: Document | None = None) -> Job:
        """Starts a load. `choices` are remembered if the model loads with them."""
        self._models.get(name)
        parsed = choices and {key: _parse_choice(choices, key) for key in choices}
        return self.jobs.start(f"Load {name}", lambda job: self._load(name, parsed), parsed, model=name)

    def download(self, typed: str, is_chosen: bool = False, replaces: bool = False) -> Job:
        """Starts a download. If `typed` leaves several quantizations open, the job only offers them.

        A copy that is here and cannot load fails the job, unless it `replaces` that.
        """
        typed = typed.strip()
        hub = HubModel.parse(typed, needs_owner=False)
        if hub is None:
            raise ActionError(f"{typed!r} is not a Hugging Face id; give ORG/NAME")

        async def work(job: Job) -> str:
            if not (is_chosen or hub.quantization or TAG.search(hub.branch or "")):
                job.note, self.offered = "Listing its files", None
                if len(offers := await _offers(typed)) > 1:
                    self.offered = RepositoryOffers(hub.repo_id, offers)
                    return f"It has {len(offers)} sets of weights; choose one under Download"
            return await self._fetch(job, typed, hub, replaces)

        part = hub.quantization or (None if hub.is_on_main else hub.branch)
        return self.jobs.start(f"Download {hub.repo_id}{f' ({part})' if part else ''}", work, replaces)

    def get_recommended(self) -> Job:
        name, choices = HubModel(RECOMMENDED).folder_name, {"bits": RECOMMENDED_BITS}

        async def work(job: Job) -> str:
            await self._fetch(job, RECOMMENDED, HubModel(RECOMMENDED), replaces=False)
            job.note, job.fraction = "Loading", None
            return await self._load(name, choices)

        return self.jobs.start(f"Download {RECOMMENDED}", work, model=name)

    def quantize(
        self, name: str, bits: int, group_size: int | None, calibration: str, to: str = "gptq"
    ) -> Job:
        if to not in ("gptq", "marlin"):
            raise ActionError(f"{to!r} is not a format that Quantize writes")
        flags = [f"--gptq-bits={bits}", f"--format={to}"]
        flags += [f"--groupsize={group_size}"] if group_size else []
        flags += _calibration_flags(calibration)
        return self._write_copy("quantize", name, f"{to}-{int(bits)}bit", flags)

    async def plan_fit(self, name: str, gib: object) -> MemoryFit:
        """What fitting the model in so much memory would mean. Reading a new model takes seconds."""
        path, catalog = (await asyncio.to_thread(self._models.get, name)).path, self._models.catalog
        entry = await catalog.describe(path)
        if isinstance(entry, CatalogEntry) and entry.group_size is not None:  # a folder may hold floats too
            floats = await catalog.describe(path, bits=0)
            entry = floats if isinstance(floats, CatalogEntry) else entry
        if not isinstance(entry, CatalogEntry):
            raise ActionError(for_page(entry or f"{name} could not be read"))
        return MemoryFit.within(name, entry, gib)

    def is_unfinished(self, fit: MemoryFit) -> bool:
        """Whether an earlier run of it has left work to go on from."""
        out = self._fitted_file(fit)
        is_running = any(job.state == "running" and job.model == fit.name for job in self.jobs.listing())
        return not is_running and out.with_name(f".{out.name}.quantizing").is_dir()

    def fit(self, fit: MemoryFit, calibration: str) -> Job:
        """Starts writing a GGUF. The same plan has the same file, so it resumes after any interruption."""
        source, out = self._models.get(fit.name).path, self._fitted_file(fit)
        flags = ["--format=gguf", f"--target-bits={fit.bits:g}", *_calibration_flags(calibration)]

        async def work(job: Job) -> str:
            try:
                await run_command(["quantize", source, "--out", out, *flags], job)
            except ActionError as error:
                raise fit.reworded(error) from None
            return f"Wrote {out.stem}"

        return self.jobs.start(f"Quantize {fit.name}", work, *flags, model=fit.name)

    def convert(self, name: str, to: str) -> Job:
        if not to.isalpha():
            raise ActionError(f"{to!r} is not a format")
        flags = [f"--to={to}", *["--with-tokenizer"] * (to == "fastertransformer")]
        return self._write_copy("convert", name, to, flags, ".gguf" * (to == "gguf"))

    def delete(self, name: str) -> Job:
        """Starts deleting a model of the first model folder. One that is in use is refused."""

        async def work(job: Job) -> str:
            models = await asyncio.to_thread(self._models.listing)
            if name not in models:
                raise NotFound(f"There is no model {name!r} in {self._models.folder}")
            await self._require_unused(models[name])
            removal = asyncio.create_task(asyncio.to_thread(self._remove, models[name], models.values()))
            with contextlib.suppress(asyncio.CancelledError):  # it is too late, and the job must say so
                await asyncio.shield(removal)
            await removal
            return f"Deleted {name}"

        return self.jobs.start(f"Delete {name}", work)

    def _remove(self, model: LocalModel, listed: Iterable[LocalModel]) -> None:
        remove_model(model, self._models.folder, listed)
        forget_deleted_models(self._models.user_data / FOLDER_NAME)

    async def _require_unused(self, model: LocalModel) -> None:
        if any(each.state == "loading" for each in self._models.pooled()):
            raise ActionError("A model is loading; try again when it has loaded")
        if any(path.is_relative_to(model.path.resolve()) for path in await self._models.paths_in_use()):
            raise ActionError(f"{model.name} is in use; unload the model first")
        for job in self.jobs.listing():
            if job.state == "running" and job.model == model.name:
                raise ActionError(f"{model.name} is in use; first wait for, or cancel, {job.title}")

    async def _fetch(self, job: Job, typed: str, hub: HubModel, replaces: bool) -> str:
        folder, flags = self._models.folder, []
        own = await self._own_models()
        copy, fault, place = held(own, hub), None, folder / hub.folder_name
        if copy:
            job.note = "Checking the copy that is here"
            if not (fault := await self._fault(copy)):
                return f"{copy.name} is here already. To fetch it afresh, delete it first"
        elif not hub.quantization and place.exists() and not any(m.path.is_relative_to(place) for m in own):
            copy, fault = LocalModel(name=place.name, path=place), "it has no config.json or GGUF"
        if copy:
            complaint = f"{copy.name} is here already, but cannot load: {fault}"
            try:
                replaced = copy if copy.gguf else LocalModel(name=place.name, path=place)
                await asyncio.to_thread(require_removable, replaced, folder, own)
            except LoadError as error:
                raise ActionError(f"{complaint}. Nor can it be replaced: {error}") from error
            if copy.gguf and not (hub.quantization or hub.branch):  # and not the repository's default
                typed = f"{hub.repo_id}/{copy.gguf.names[0]}"
            if not replaces:
                job.replacement = typed
                raise ActionError(
                    f"{complaint.removesuffix('; download it again')}. Replace or delete it in the Models tab"
                )
            flags = ["--force"]
        await run_command(["download", typed, "--model-dir", folder, *flags], job)
        return f"Downloaded {found.name if (found := held(await self._own_models(), hub)) else hub.repo_id}"

    async def _own_models(self) -> list[LocalModel]:
        models = await asyncio.to_thread(local_models, [self._models.folder], ())
        return [model for model in models if not model.store]

    async def _fault(self, model: LocalModel) -> str | None:
        self._models.catalog.forget_errors(model.path)
        if damage := await asyncio.to_thread(find_damage, model.path):
            return damage
        entry = await self._models.catalog.describe(model.path)
        return entry if isinstance(entry, str) else None

    async def _load(self, name: str, choices: Document | None) -> str:
        options = await self._models.options(name, choices)
        await self._models.check_thoroughly(name, options)
        info = await self._models.load(options)
        if choices is not None:
            self._models.remember(name, choices)
        return f"Loaded {info.name} ({info.summary})"

    def _free_path(self, name: str, suffix: str, extension: str = "") -> Path:
        """Where a copy of the model can go."""
        taken = [path.name.removesuffix(extension) for path in self._models.folder.glob("*")]
        return self._models.folder / (
            unique_name(f"{as_file_name(name)}-{suffix}", taken, "{}-{}") + extension
        )

    def _fitted_file(self, fit: MemoryFit) -> Path:
        return self._free_path(fit.name, f"{min(fit.bits, FULL_BITS):g}bpw", ".gguf")

    def _write_copy(self, command: str, name: str, suffix: str, flags: list[str], extension: str = "") -> Job:
        source, out = self._models.get(name).path, self._free_path(name, suffix, extension)

        async def work(job: Job) -> str:
            await run_command([command, source, "--out", out, *flags], job)
            return f"Wrote {out.name.removesuffix(extension)}"

        return self.jobs.start(f"{command.capitalize()} {name}", work, *flags, model=name)


def _calibration_flags(calibration: str) -> list[str]:
    if calibration not in ("", "wikitext2", "c4"):
        raise ActionError("To calibrate on a file, use halfbyte quantize on the command line")
    return [f"--calibration={calibration}"] if calibration else []


async def _offers(model: str) -> list[Offer]:
    """By a command, since a busy Hub may be waited for for minutes, and a thread could not be cancelled."""
    lines = map(json.loads, (await run_command(["download", model, "--list", "--json"])).splitlines())
    return [Offer(**{field.name: line[field.name] for field in fields(Offer)}) for line in lines]


def _parse_choice(choices: Document, key: str) -> object:
    """None, the empty text of a blank field, or an unticked box leaves the choice to the loader."""
    if choices[key] in (None, "") or key in ("family", "cpu_moe"):
        return choices[key] or None
    try:
        value = number_field(choices, key, 0)
        if key == "kv_bits":
            return checked_kv_bits(int(value))
    except ValueError as error:
        raise ActionError(f"The {str(error).replace(key, key.replace('_', ' '), 1)}") from None
    if value < 1 and (key, value) not in (("bits", 0), ("group_size", -1)):
        raise ActionError(f"The {key.replace('_', ' ')} is {value}, but must be 1 or more, or blank")
    return value
