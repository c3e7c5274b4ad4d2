"""Loading, downloading, quantizing and converting models, each as a job."""

import asyncio
import json
from dataclasses import dataclass, fields

from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.hub.offers import Offer
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.model import as_file_name
from halfbyte.loaders.sources.local.names import held
from halfbyte.loaders.sources.quantizations import TAG
from halfbyte.modules.library.document_folder import unique_name
from halfbyte.modules.library.documents import Document, number_field
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.serving.jobs import Job, Jobs, run_command
from halfbyte.modules.serving.models import ModelManager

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
        return self.jobs.start(f"Load {name}", lambda job: self._load(name, parsed))

    def download(self, typed: str, is_chosen: bool = False) -> Job:
        """Starts a download. If `typed` leaves several quantizations open, the job only offers them."""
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
            await run_command(["download", typed, "--model-dir", self._models.folder], job)
            own = await asyncio.to_thread(local_models, [self._models.folder], ())
            return f"Downloaded {found.name if (found := held(own, hub)) else hub.repo_id}"

        part = hub.quantization or (None if hub.is_on_main else hub.branch)
        return self.jobs.start(f"Download {hub.repo_id}{f' ({part})' if part else ''}", work)

    def get_recommended(self) -> Job:
        name, choices = HubModel(RECOMMENDED).folder_name, {"bits": RECOMMENDED_BITS}

        async def work(job: Job) -> str:
            await run_command(["download", RECOMMENDED, "--model-dir", self._models.folder], job)
            job.note, job.fraction = "Loading", None
            return await self._load(name, choices)

        return self.jobs.start(f"Download {RECOMMENDED}", work)

    def quantize(self, name: str, bits: int, group_size: int | None, calibration: str) -> Job:
        if calibration not in ("", "wikitext2", "c4"):
            raise ActionError("To calibrate on a file, use halfbyte quantize on the command line")
        flags = [f"--gptq-bits={bits}"]
        flags += [f"--groupsize={group_size}"] if group_size else []
        flags += [f"--calibration={calibration}"] if calibration else []
        return self._write_copy("quantize", name, f"gptq-{int(bits)}bit", flags)

    def convert(self, name: str, to: str) -> Job:
        if not to.isalpha():
            raise ActionError(f"{to!r} is not a format")
        return self._write_copy("convert", name, to, [f"--to={to}"])

    async def _load(self, name: str, choices: Document | None) -> str:
        info = await self._models.load(await self._models.options(name, choices))
        if choices is not None:
            self._models.remember(name, choices)
        return f"Loaded {info.name} ({info.summary})"

    def _write_copy(self, command: str, name: str, suffix: str, flags: list[str]) -> Job:
        source = self._models.get(name).path
        taken = [path.name for path in self._models.folder.glob("*")]
        out = self._models.folder / unique_name(f"{as_file_name(name)}-{suffix}", taken, "{}-{}")

        async def work(job: Job) -> str:
            await run_command([command, source, "--out", out, *flags], job)
            return f"Wrote {out.name}"

        return self.jobs.start(f"{command.capitalize()} {name}", work)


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
    except ValueError as error:
        raise ActionError(str(error)) from None
    if value < 1 and (key, value) not in (("bits", 0), ("group_size", -1)):
        raise ActionError(f"The {key.replace('_', ' ')} is {value}, but must be 1 or more, or blank")
    return value
