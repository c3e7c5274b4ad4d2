"""Quantizing a model to fit in some memory, as the page does."""

import re
import shutil

import pytest

from halfbyte.kernels.host import GIB
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.quantize.saved_work import SavedWork
from halfbyte.modules.serving import memory_fit
from halfbyte.modules.serving.model_jobs import ModelJobs
from tests.loaders.gptq_files import write_gptq
from tests.serving.test_model_jobs import models, outcome  # noqa: F401
from tests.tiny_models import build_model

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The K types do not suit its width. Its 16 positions keep calibration short."""
    return build_model(tmp_path_factory.mktemp("fit") / "tiny", max_position_embeddings=16)


@pytest.fixture
def jobs(models, tiny):  # noqa: F811
    shutil.copytree(tiny, models.folder / "tiny")
    return ModelJobs(models)


def least_gib(message):
    return re.search(r"needs at least (\S+) GiB", str(message))[1]


@pytest.mark.parametrize("typed", ["", None, "much", "0", "-1", "nan", "inf", "1e400", [1]])
async def test_what_is_no_amount_of_memory_is_refused(jobs, typed):
    with pytest.raises(ActionError, match="number of GiB"):
        await jobs.plan_fit("tiny", typed)


async def test_the_amount_may_have_a_comma_and_its_unit(jobs):
    assert await jobs.plan_fit("tiny", " 0,0003 GiB") == await jobs.plan_fit("tiny", 0.0003)


async def test_under_four_bits_save_memory_only_without_a_gpu(jobs, monkeypatch):
    monkeypatch.setattr(memory_fit, "may_have_gpu", lambda: True)
    with pytest.raises(ActionError, match=r"4\.25 bits a weight") as refusal:
        await jobs.plan_fit("tiny", 0.0001)
    less = 0.8 * float(least_gib(refusal.value))
    with pytest.raises(ActionError, match="needs at least"):
        await jobs.plan_fit("tiny", less)
    monkeypatch.setattr(memory_fit, "may_have_gpu", lambda: False)
    assert 3 < (await jobs.plan_fit("tiny", less)).bits < 3.5


async def test_a_quantized_model_is_refused_unless_its_folder_has_floats_too(jobs, models):  # noqa: F811
    folder = models.folder / "tiny"
    write_gptq(folder, folder / "tiny-4bit.safetensors")
    assert (await jobs.plan_fit("tiny", 1)).entry.format == "float"
    (folder / "model.safetensors").unlink()
    with pytest.raises(ActionError, match="tiny is already quantized"):
        await jobs.plan_fit("tiny", 1)


@pytest.mark.slow
async def test_refusals_lead_to_an_amount_that_works_and_a_broken_run_resumes(jobs, models, monkeypatch):  # noqa: F811
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ActionError, match=r"2\.63 bits a weight and a context of 16 tokens") as refusal:
        await jobs.plan_fit("tiny", 0.0001)
    failure = await outcome(jobs.fit(await jobs.plan_fit("tiny", least_gib(refusal.value)), ""))
    assert failure.startswith("failed: tiny needs at least")
    fit, saved, save = await jobs.plan_fit("tiny", gib := least_gib(failure)), [], SavedWork.save_block

    def save_until_the_disk_is_full(work, index, *rest):
        saved.append(index)
        if saved == [0, 1]:
            raise OSError("No space left on device")
        save(work, index, *rest)

    monkeypatch.setattr(SavedWork, "save_block", save_until_the_disk_is_full)
    assert not jobs.is_unfinished(fit)
    assert "No space left" in await outcome(jobs.fit(fit, ""))
    assert jobs.is_unfinished(fit)
    name = f"tiny-{fit.bits:g}bpw"
    assert await outcome(jobs.fit(fit, "")) == f"done: Wrote {name}"
    assert saved.count(0) == 1 and not jobs.is_unfinished(fit)
    entry = await models.catalog.describe(models.get(name).path)
    assert 0.8 * float(gib) < entry.memory_bytes / GIB <= float(gib)


@pytest.mark.slow
async def test_a_float_model_is_offered_as_a_gguf_which_is_then_listed(jobs, models):  # noqa: F811
    assert (await models.catalog.describe(models.get("tiny").path)).targets == ["float", "gguf"]
    assert await outcome(jobs.convert("tiny", "gguf")) == "done: Wrote tiny-gguf"
    entry = await models.catalog.describe(models.get("tiny-gguf").path)
    assert entry.file_type == "F16" and entry.targets == ["float"]
