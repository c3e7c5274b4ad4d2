"""Loading, downloading, quantizing and converting models, each as a job."""

from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.modules.library.document_folder import unique_name
from halfbyte.modules.library.documents import Document, number_field
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.serving.jobs import Job, Jobs, run_command
from halfbyte.modules.serving.models import ModelManager

RECOMMENDED = "HuggingFaceTB/SmolLM2-360M-Instruct"
RECOMMENDED_BITS = 4


class ModelJobs:
    """The jobs that the page starts. It can name only the models that the manager lists."""

    def __init__(self, models: ModelManager) -> None:
        self.jobs = Jobs()
        self._models = models

    def load(self, name: str, choices: Document | None = None) -> Job:
        """Starts a load. `choices` are remembered if the model loads with them."""
        self._models.folder_of(name)
        parsed = choices and {key: _parse_choice(choices, key) for key in choices}
        return self.jobs.start(f"Load {name}", lambda job: self._load(name, parsed))

    def download(self, typed: str) -> Job:
        hub = HubModel.parse(typed.strip(), needs_owner=False)
        if hub is None:
            raise ActionError(f"{typed!r} is not a Hugging Face id; give ORG/NAME")

        async def work(job: Job) -> str:
            await run_command(["download", typed.strip(), "--model-dir", self._models.folder], job)
            return f"Downloaded {hub.folder_name}"

        return self.jobs.start(f"Download {hub.repo_id}", work)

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
        source = self._models.folder_of(name)
        taken = [path.name for path in self._models.folder.glob("*")]
        out = self._models.folder / unique_name(f"{name}-{suffix}", taken, "{}-{}")

        async def work(job: Job) -> str:
            await run_command([command, source, "--out", out, *flags], job)
            return f"Wrote {out.name}"

        return self.jobs.start(f"{command.capitalize()} {name}", work)


def _parse_choice(choices: Document, key: str) -> object:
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
