"""From LoadOptions to a LoadPlan."""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest

from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.model import plan
from halfbyte.modules.model.options import LoadOptions, PromptCache
from halfbyte.modules.model.plan import BackendChoice, ModelRequest, Offload, plan_load
from halfbyte.modules.model.rank_info import RankInfo

RANK = RankInfo(ranks=8, local_ranks=4, store_host="", store_port=0)
PLAIN = LoadOptions(model="model", model_dir=Path())
CHANGED = {
    "model": "other",
    "model_dir": Path("other"),
    "more_model_dirs": (Path("second"),),
    "bits": 0,
    "family": "opt",
    "group_size": -1,
    "kernels": "reference",
    "cpu_only": True,
    "threads": 3,
    "context_size": 64,
    "kv_bits": 8,
    "exact_head": True,
    "tokenizer": "other",
    "mmproj": Path("mmproj.gguf"),
    "chat_template": "{{ messages }}",
    "tensor_parallel": 2,
    "rank_info": RANK,
    "gpu_layers": (1,),
    "gpu_memory": (1,),
    "cpu_memory": 1,
    "auto_devices": True,
    "cpu_moe": True,
    "speculate": 0,
    "draft_model": "small",
    "lora": LocalAdapter(name="tuned", path=Path("tuned")),
    "prompt_cache": PromptCache(Path("cache"), 1),
}


@pytest.mark.parametrize("name", [field.name for field in fields(LoadOptions)])
def test_every_option_reaches_the_plan(name):
    assert plan_load(replace(PLAIN, **{name: CHANGED[name]})) != plan_load(PLAIN)


def test_the_ranks_of_a_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr(plan, "default_threads", lambda: 8)
    cases = [{}, {"tensor_parallel": 2}, {"tensor_parallel": 8, "rank_info": RANK}, {"tensor_parallel": 16}]
    assert [plan_load(replace(PLAIN, **case)).backend.threads for case in cases] == [None, 4, 2, 1]
    assert plan_load(replace(PLAIN, tensor_parallel=2, threads=3)).backend.threads == 3


def test_a_draft_takes_the_kernels_and_nothing_that_describes_its_target():
    draft = plan_load(LoadOptions(**CHANGED)).draft
    assert (draft.model, draft.placement) == (ModelRequest("small"), Offload())
    assert (draft.backend, draft.tokenizer, draft.draft) == (BackendChoice("reference", 3, True), None, None)
    assert draft.kv_bits == 8


def test_a_request_crosses_between_ranks_as_json():
    request = plan_load(LoadOptions(**CHANGED)).model
    assert ModelRequest.from_dict(json.loads(json.dumps(asdict(request)))) == request
