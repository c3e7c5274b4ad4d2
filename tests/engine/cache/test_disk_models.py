"""The prompt cache with real models, loaded as the worker loads them."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.modules.engine.cache.disk.folder import ModelFolder
from halfbyte.modules.engine.cache.disk.opening import open_store
from halfbyte.modules.engine.cache.disk.store import DiskStore
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.process.worker import _load_generator
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.offload import OffloadRunner
from halfbyte.modules.model.options import PromptCache
from tests.draft_heads import add_head
from tests.engine.fakes import run, scores_of
from tests.engine.test_pictures import FIRST, LIKE_FIRST, Watched, about, ask
from tests.scale.steps import lazy_model, plan_of
from tests.shared import shared_path
from tests.tiny_models import edit_json
from tests.tiny_seers import build_seer

pytestmark = pytest.mark.slow

REQUEST = Request(tuple(range(5, 125)), 6, Sampling(temperature=0), logprobs=0)


def check_restart(start):
    results = []
    for _ in range(2):
        events = run(engine := start(), REQUEST)
        engine.saver.finish()
        results.append((scores_of(events), events[-1].timings.cache_n))
    assert results[0][1] == 0 and results[1] == (results[0][0], 96)


@pytest.mark.parametrize("name", ["qwen3-F16.gguf", "gemma3", "qwen3_5", "lfm2"])
def test_a_restart_changes_no_score(tmp_path, name):
    options = {"kernels": "cpu", "threads": 1, "prompt_cache": PromptCache(tmp_path / "cache", 2**30)}
    plan = plan_of(shared_path(f"families/{name}"), context_size=256, **options)
    check_restart(lambda: _load_generator(plan, SimpleNamespace(give_up=None))[0])


def test_every_stage_of_an_offloaded_model_is_restored(tmp_path):
    model, backend = lazy_model(folder := shared_path("families/gemma4")), CpuBackend(1)

    def start():
        stages = [(backend, layers) for layers in model.spec.layer_groups]
        runner = OffloadRunner(model, stages, Limits(32, 256, 16, None, 8))
        return Engine(runner, disk=DiskStore(ModelFolder(tmp_path, 2**30, folder), runner.transfer(), ""))

    check_restart(start)


def test_a_restart_spares_the_tower_and_tells_pictures_apart(tmp_path):
    folder, found = build_seer(tmp_path / "seer", "qwen3_vl"), []
    plan = plan_of(folder, kernels="cpu", threads=1, prompt_cache=PromptCache(tmp_path / "cache", 2**30))
    for data in (FIRST, FIRST, LIKE_FIRST):
        model = load_model(plan)
        tower, disk = Watched(model.tower), open_store(plan.prompt_cache, model)
        engine = Engine(model.runner, model.tokenizer, tower=tower, disk=disk)
        events = run(engine, ask(about(data, "What is it? " * 20)))
        engine.saver.finish()
        found.append((tower.encodings, scores_of(events)))
    assert [encodings for encodings, _ in found] == [1, 0, 1]
    assert found[0][1] == found[1][1] != found[2][1]


def test_the_fingerprint_changes_with_all_that_shapes_a_page(tmp_path, monkeypatch):
    folder = shutil.copytree(shared_path("families/phi3"), tmp_path / "phi3", copy_function=shutil.copyfile)
    steady = lazy_model(folder).spec.long_rotary.after

    def fingerprint(**changes):
        options = {"kernels": "cpu", "threads": 1, "context_size": steady} | changes
        return load_model(plan_of(folder, **options)).fingerprint()

    found = [fingerprint()]
    assert fingerprint(threads=2, context_size=steady - 1, speculate=0) == found[0]
    changes = {"kernels": "reference", "bits": 8, "context_size": steady + 1, "exact_head": True}
    found += [fingerprint(**{name: value}) for name, value in changes.items()]
    found += [fingerprint(kernels="reference", kv_bits=8)]
    edit_json(folder / "config.json", rms_norm_eps=0.01)
    found.append(fingerprint())
    times = (weights := folder / "model.safetensors").stat()
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    found.append(fingerprint())
    monkeypatch.setattr("halfbyte.modules.model.fingerprint.CODE_SUFFIXES", (".py",))  # another build
    found.append(fingerprint())
    assert len(set(found)) == len(found)


FINGERPRINT = """
from pathlib import Path
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.model.adapters import _identity
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load

options = LoadOptions(model={folder!r}, model_dir=Path({folder!r}), kernels="cpu", threads=1, bits=4)
print(load_model(plan_load(options), draft_head=True).fingerprint())
print(_identity(LocalAdapter("any", Path({folder!r}, "model.safetensors"))))
"""


def test_another_process_has_the_same_keys_for_a_model_its_tower_its_head_and_an_adapter(tmp_path, capsys):
    add_head(folder := build_seer(tmp_path / "seer", "qwen3_5"))
    exec(script := FINGERPRINT.format(folder=str(folder)))
    other = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert other.decode() == capsys.readouterr().out


def test_a_model_whose_pages_cannot_be_copied_says_so(tmp_path, caplog):
    model = SimpleNamespace(runner=SimpleNamespace(transfer=lambda: None), info=SimpleNamespace(name="old"))
    assert open_store(PromptCache(tmp_path, 1), model) is None
    assert "--prompt-cache has no effect on old" in caplog.text
