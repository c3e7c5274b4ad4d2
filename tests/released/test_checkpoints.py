"""The checkpoints that the release wrote hold the same weights, and predict the same."""

import hashlib
import json
from pathlib import Path
from unittest.mock import ANY

import pytest
from safetensors.numpy import load_file

from tests.released.clients import post
from tests.released.release import CHECKPOINTS, DATA, assert_holds

pytestmark = pytest.mark.parametrize("name", ["marlin", "gptq"])

# In nats. The reference kernels compute in fp32 and keep keys and values in fp16 at worst, whose step is
# 1e-3 of a value. A misread weight moves a log probability by tenths.
REFERENCE_TOLERANCE = 0.01
# The fast kernels round activations and the head to 8 bits, which docs/performance.md puts under 1%.
FAST_TOLERANCE = 0.05


def test_inspect(halfbyte, models, name):
    result = halfbyte("inspect", name, "--model-dir", models, "--json")
    assert result.status == 0, result.err
    facts = json.loads(result.out)
    facts["path"] = Path(facts["path"]).relative_to(models).as_posix()
    expected = CHECKPOINTS[name]["inspect"]
    # These are estimates for the kernels at hand, and the reasons are prose.
    estimates = {key: pytest.approx(expected[key], rel=0.25) for key in ("weights_bytes", "memory_bytes")}
    marlin = {"fits": expected["marlin"]["fits"], "reasons": [ANY] * len(expected["marlin"]["reasons"])}
    assert_holds(facts, expected | estimates | {"marlin": marlin})


def test_every_weight_is_read_exactly(halfbyte, models, name):
    """A 4-bit code times an fp16 scale is exact in fp32, on any processor."""
    result = halfbyte("convert", name, "--to", "float", "--dtype", "fp32", "--model-dir", models)
    assert result.status == 0, result.err
    digests = {
        key: hashlib.sha256((tensor + 0.0).tobytes()).hexdigest()[:16]  # the sum turns -0.0 into 0.0
        for file in (models / f"{name}-float").glob("*.safetensors")
        for key, tensor in load_file(file).items()
    }
    assert digests == CHECKPOINTS[name]["weights_sha256"]


@pytest.mark.parametrize(
    ("kernels", "tolerance"), [("reference", REFERENCE_TOLERANCE), ("auto", FAST_TOLERANCE)]
)
def test_perplexity(halfbyte, models, name, kernels, tolerance):
    flags = ("--text", DATA / "text.txt", "--window", 32, "--windows", 8, "--kernels", kernels, "--json")
    result = halfbyte("perplexity", models / name, *flags)
    assert result.status == 0, result.err
    expected = CHECKPOINTS[name]["perplexity"]
    near = pytest.approx(expected["perplexity"], rel=tolerance)
    assert_holds(json.loads(result.out), expected | {"perplexity": near})


@pytest.mark.slow
def test_served_log_probabilities(stored_server, name):
    expected = CHECKPOINTS[name]
    scoring = {"prompt": expected["prompt"], "echo": True, "logprobs": 1, "max_tokens": 0}
    reply = post(stored_server, "/v1/completions", model=name, **scoring)
    assert reply["model"] == name
    assert post(stored_server, "/v1/internal/encode", text=expected["prompt"])["tokens"] == expected["tokens"]
    first, *rest = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert first is None
    assert rest == pytest.approx(expected["logprobs"], abs=REFERENCE_TOLERANCE)
