"""Background jobs, such as a download, with progress and cancellation. They outlive a closed page."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.serving.page_advice import for_page

# The commands import torch, which this process must not. -P keeps the working directory off the path.
PROGRAM = (sys.executable, "-P", "-c", "from halfbyte.modules.cli.main import main; raise SystemExit(main())")
ERROR_PREFIX = "halfbyte: error: "
CLEANUP_SECONDS = 10  # for a cancelled command to remove its partial output


@dataclass(slots=True)
class Job:
    id: int
    title: str
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    note: str = ""  # the step under way, or the outcome
    fraction: float | None = None  # of that step, if it is known
    request: tuple[str, ...] = ()  # what was asked, where the title leaves some of it out
    model: str | None = None  # the local one that it reads
    replacement: str | None = None  # after a failure: the download that could replace a damaged copy


class Jobs:
    def __init__(self) -> None:
        self.ended = 0  # a page that sees it change lists the models again
        self._jobs: dict[int, tuple[Job, asyncio.Task[None]]] = {}
        self._ids = itertools.count(1)

    def listing(self) -> list[Job]:
        return [job for job, _ in self._jobs.values()]

    def start(
        self, title: str, work: Callable[[Job], Awaitable[str]], *request: object, model: str | None = None
    ) -> Job:
        """Starts a job, unless the same `request` is under way. `work` returns the outcome as a sentence.

        The jobs that have ended make way, but a failure stays until it is dismissed or tried again.
        """
        asked = tuple(map(str, request))
        for job, task in self._jobs.values():
            if job.title == title and not task.done():
                if job.request != asked or task.cancelling():
                    raise ActionError(f"Already under way: {title}")
                return job
        self._jobs = {
            id: (job, task)
            for id, (job, task) in self._jobs.items()
            if not task.done() or (job.state == "failed" and job.title != title)
        }
        job = Job(next(self._ids), title, request=asked, model=model)
        task = asyncio.create_task(self._run(job, work))
        task.add_done_callback(lambda _: self._end(job))
        self._jobs[job.id] = job, task
        return job

    def cancel(self, id: int) -> None:
        """Cancels a job, or dismisses it if it has ended."""
        if id in self._jobs:
            job, task = self._jobs[id]
            if task.done():
                del self._jobs[id]
            elif not task.cancelling():
                job.note = "Cancelling"
                task.cancel()

    async def close(self) -> None:
        tasks = [task for _, task in self._jobs.values()]
        for id in list(self._jobs):
            self.cancel(id)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, job: Job, work: Callable[[Job], Awaitable[str]]) -> None:
        try:
            job.note, job.state = await work(job), "done"
        except (HalfbyteError, OSError) as error:
            job.note, job.state = for_page(str(error)), "failed"
        except Exception:
            job.note, job.state = "It failed unexpectedly; the server's log has the cause", "failed"
            raise

    def _end(self, job: Job) -> None:
        if job.state == "running":
            job.note, job.state = "Cancelled", "cancelled"
        self.ended += 1


async def run_command(words: Sequence[object], job: Job | None = None, *, check: bool = True) -> str:
    """Runs `halfbyte WORDS` and returns what it printed, less the progress, which goes to `job`.

    A failure raises the command's own message; without `check`, only if it printed nothing.
    """
    process = await asyncio.create_subprocess_exec(
        *PROGRAM,
        *map(str, words),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | {"HALFBYTE_PROGRESS": "json"},
        start_new_session=True,
        limit=2**24,
    )
    assert process.stdout is not None and process.stderr is not None
    complaints = asyncio.create_task(process.stderr.read())
    try:
        output = "".join(
            [line.decode(errors="replace") async for line in process.stdout if not _progress(line, job)]
        )
        status = await process.wait()
    finally:
        await _terminate(process)
        log = (await complaints).decode(errors="replace").strip()
    if status and (check or not output):
        _, prefix, message = log.rpartition(ERROR_PREFIX)
        if status == -signal.SIGKILL:
            raise ActionError(f"{words[0]} was killed, perhaps for lack of memory")
        raise ActionError(message if prefix else f"{words[0]} ended with status {status}: {log[-500:]}")
    return output


def _progress(line: bytes, job: Job | None) -> bool:
    try:
        report = json.loads(line)
        task, done, total = report["task"], report["done"], report["total"]
    except (ValueError, TypeError, KeyError):
        return False
    if job is not None:
        job.note, job.fraction = str(task), min(1, done / total) if total else None
    return True


async def _terminate(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        if process.returncode is None:
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), CLEANUP_SECONDS)
            except TimeoutError:
                os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
