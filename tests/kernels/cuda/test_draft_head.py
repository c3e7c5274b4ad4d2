"""A model's own draft head on the CUDA kernels."""

from dataclasses import replace

import pytest

from halfbyte.kernels.cuda import CudaBackend
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model import load as load_module
from tests.draft_heads import PlainHead, errors_of, load, watch_guesses
from tests.engine.fakes import always_draft, run
from tests.shared import shared_path


@pytest.mark.slow
def test_replayed_passes_give_the_logits_of_plain_torch(gpu, monkeypatch):
    folder, backend = shared_path("families/qwen3_5"), CudaBackend(gpu)
    monkeypatch.setattr(load_module, "choose_backend", lambda *choice: backend)
    model = load(folder, max_rows=32)
    model.runner.profile = replace(backend.profile, logits_on_gpu=False, takes_device_tokens=False)
    always_draft(monkeypatch)
    seen = watch_guesses(monkeypatch)
    request = Request(tuple(range(5, 25)), 5, Sampling(seed=1), ignore_eos=True)
    run(Engine(model.runner, speculate=2, draft=model.draft_head), request)
    assert len(seen) == 5 and errors_of(seen, PlainHead(folder)).max() < 0.02
