"""Loading, downloading, quantizing and converting models, each as a job."""

import dataclasses
from pathlib import Path
from typing import Any

from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.locate import list_models
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.library.document_folder import unique_name
from halfbyte.modules.library.documents import Document, number_field
from halfbyte.modules.library.errors import ActionError, NotFound
from halfbyte.modules.library.remembered_options import remember, remembered
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.catalog import Catalog
from halfbyte.modules.serving.jobs import Job, Jobs, run_command

RECOMMENDED = "HuggingFaceTB/SmolLM2-360M-Instruct"
RECOMMENDED_BITS = 4
# Flags that describe one model's files, and so do not carry over to another.
OWN_OPTIONS = ("bits", "family", "group_size", "tokenizer")


class Models:
    """A page can name only the models under the model folder, and one that the command line named."""

    def __init__(self, engine: EngineClient, startup: LoadOptions, user_data: Path) -> None:
        self.jobs = Jobs()
        self.catalog = Catalog()
        self.folder = startup.model_dir.absolute()
        self._engine = engine
        self._startup = startup
        self._user_data = user_data
        self._first: dict[str, Path] = {}  # the command line's, once it has loaded

    def folders(self) -> dict[str, Path]:
        info, options = self._engine.info, self._engine.options
        if info and options and options.model == self._startup.model:
            self._first = {info.name: info.folder}
        return {name: self.folder / name for name in list_models(self.folder)} | self._first

    def choices(self, name: str) -> dict[str, Any]:
        """The options that a load would use, of those that the page can set."""
        options = self.options(name)
        return {
            key: getattr(options, key) for key in ("bits", "group_size", "context_size", "threads", "family")
        }

    def options(self, name: str, choices: Document | None = None) -> LoadOptions:
        """The command line's, under `choices` or else under those remembered."""
        self._folder(name)
        options = self._startup
        if name not in self._first:
            cleared: dict[str, Any] = dict.fromkeys(OWN_OPTIONS if options.model else ())
            options = dataclasses.replace(options, model=name, **cleared)
        if choices is None:
            choices = remembered(name, self.folder, self._user_data)
        return dataclasses.replace(options, **choices)

    def load(self, name: str, choices: Document | None = None) -> Job:
        """`choices` are remembered if the model loads with them."""
        checked = choices and {key: _checked(choices, key) for key in choices}
        options = self.options(name, checked)
        return self.jobs.start(f"Load {name}", lambda job: self._load(name, options, checked))

    def download(self, typed: str) -> Job:
        hub = HubModel.parse(typed.strip(), needs_owner=False)
        if hub is None:
            raise ActionError(f"{typed!r} is not a Hugging Face id; give ORG/NAME")

        async def work(job: Job) -> str:
            await run_command(["download", typed.strip(), "--model-dir", self.folder], job)
            return f"Downloaded {hub.folder_name}"

        return self.jobs.start(f"Download {hub.repo_id}", work)

    def get_recommended(self) -> Job:
        name, choices = HubModel(RECOMMENDED).folder_name, {"bits": RECOMMENDED_BITS}

        async def work(job: Job) -> str:
            await run_command(["download", RECOMMENDED, "--model-dir", self.folder], job)
            job.note, job.fraction = "Loading", None
            return await self._load(name, self.options(name, choices), choices)

        return self.jobs.start(f"Download {RECOMMENDED}", work)

    def quantize(self, name: str, bits: int, group_size: int | None, calibration: str) -> Job:
        if calibration not in ("", "wikitext2", "c4"):
            raise ActionError("To calibrate on a file, use halfbyte quantize on the command line")
        flags = [f"--gptq-bits={bits}"]
        flags += [f"--groupsize={group_size}"] if group_size else []
        flags += [f"--calibration={calibration}"] if calibration else []
        return self._derive("quantize", name, f"gptq-{int(bits)}bit", flags)

    def convert(self, name: str, to: str) -> Job:
        if not to.isalpha():
            raise ActionError(f"{to!r} is not a format")
        return self._derive("convert", name, to, [f"--to={to}"])

    async def _load(self, name: str, options: LoadOptions, choices: Document | None) -> str:
        info = await self._engine.load(options)
        if choices is not None:
            remember(name, choices, self._user_data)
        return f"Loaded {info.name} ({info.summary})"

    def _derive(self, command: str, name: str, suffix: str, flags: list[str]) -> Job:
        source = self._folder(name)
        taken = [path.name for path in self.folder.glob("*")]
        out = self.folder / unique_name(f"{name}-{suffix}", taken, "{}-{}")

        async def work(job: Job) -> str:
            await run_command([command, source, "--out", out, *flags], job)
            return f"Wrote {out.name}"

        return self.jobs.start(f"{command.capitalize()} {name}", work)

    def _folder(self, name: str) -> Path:
        folders = self.folders()
        if name not in folders:
            raise NotFound(f"There is no model {name!r} in {self.folder}" if name else "Choose a model first")
        return folders[name]


def _checked(choices: Document, key: str) -> object:
    """None, or the empty text of a blank field, leaves the choice to the loader."""
    if choices[key] in (None, "") or key == "family":
        return choices[key] or None
    try:
        value = number_field(choices, key, 0)
    except ValueError as error:
        raise ActionError(str(error)) from None
    if value < 1 and (key, value) not in (("bits", 0), ("group_size", -1)):
        raise ActionError(f"The {key.replace('_', ' ')} is {value}, but must be 1 or more, or blank")
    return value
