import sys

import psutil
import pytest

from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving import jobs
from halfbyte.modules.serving.model_jobs import ModelJobs
from halfbyte.modules.serving.models import ModelManager
from tests.chat.conftest import until

pytestmark = pytest.mark.anyio

SLOW_COMMAND = """
import json, os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path(sys.argv[1]).write_text("cleaned up")))
print(json.dumps({"task": os.getpid(), "done": 1, "total": 4}), flush=True)
time.sleep(60)
"""


async def test_a_command_shows_its_progress_and_cleans_up_when_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "PROGRAM", (sys.executable, "-c", SLOW_COMMAND))
    running = jobs.Jobs()
    job = running.start("Slow", lambda job: jobs.run_command([tmp_path / "note"], job))
    await until(lambda: job.fraction == 0.25)
    pid = int(job.note)
    assert running.start("Slow", None) is job
    with pytest.raises(ActionError, match="Already under way"):
        running.start("Slow", None, "with another option")
    running.cancel(job.id)
    await until(lambda: job.state == "cancelled")
    assert (tmp_path / "note").read_text() == "cleaned up"
    assert not psutil.pid_exists(pid)


async def test_a_failure_stays_in_the_pages_words_until_it_is_tried_again():
    async def fail(job):
        raise ActionError("it is too large; add --gptq-bits 4")

    async def succeed(job):
        return "Done"

    running = jobs.Jobs()
    for count, (title, work) in enumerate([("A", fail), ("B", succeed), ("C", succeed)], 1):
        running.start(title, work)
        await until(lambda count=count: running.ended == count)
    assert [job.note for job in running.listing()] == ["it is too large; set Precision to 4-bit", "Done"]
    assert [running.start("A", succeed)] == running.listing()
    await running.close()


async def test_a_failure_reads_as_on_the_command_line():
    with pytest.raises(ActionError, match=r"^'fly' is not a command"):
        await jobs.run_command(["fly"])


@pytest.mark.parametrize("name", ["../elsewhere", "/", "--force", "org/hub-id"])
def test_a_page_can_name_only_a_local_model(tmp_path, name):
    models = ModelJobs(ModelManager(EngineClient(), LoadOptions(model="", model_dir=tmp_path), tmp_path))
    for start in (models.load, lambda name: models.convert(name, "marlin")):
        with pytest.raises(ActionError, match="There is no model"):
            start(name)
    assert models.jobs.listing() == []
