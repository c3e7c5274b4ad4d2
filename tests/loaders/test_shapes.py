"""The shapes of today's models, for `bench --shape` and as the benchmarks' GGUFs."""

import math
from types import SimpleNamespace

import pytest

from benchmarks.gguf_files import write_sample, write_whole
from benchmarks.gguf_shapes import gguf_shape, shape_of
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.reference import functions
from halfbyte.kernels.reference.backend import ReferenceBackend
from halfbyte.loaders.blocks import MixtureOfExperts
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.random_weights import CONFIGS, RandomWeights, is_tied
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from tests.gguf_writer import tiny_llama
from tests.tiny_models import logits_of

# As the makers state them, with no picture tower or draft layer.
BILLIONS = {"qwen3-30b-a3b": 30.53, "qwen3.5-4b": 4.21, "gemma3-4b": 3.88, "gpt-oss-20b": 20.91}
SMALL = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 64, "moe_intermediate_size": 32, "num_experts": 16}
SMALL |= {"num_local_experts": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2}


def small_spec(name):
    return describe_model(Config(name, {**CONFIGS[name], **SMALL}), name).spec


@pytest.mark.parametrize("name", BILLIONS)
def test_a_shape_has_as_many_parameters_as_its_model(name):
    parameters = sum(map(math.prod, gguf_shape(name).sizes.values()))
    assert parameters / 1e9 == pytest.approx(BILLIONS[name], abs=0.005)


def shape_file(spec, tied, folder):
    shape, sample, path = shape_of(spec, tied), folder / "sample.gguf", folder / "whole.gguf"
    vocabulary = tiny_llama(width=32).metadata
    write_sample(shape, sample, vocabulary)
    write_whole(shape, sample, path, vocabulary)
    return open_native_checkpoint(path)


@pytest.mark.slow
@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("name", BILLIONS)
def test_a_shape_runs_and_spreads_its_tokens_over_the_experts(tmp_path, monkeypatch, name, from_file):
    spec = small_spec(name)
    weights = shape_file(spec, is_tied(name), tmp_path) if from_file else RandomWeights(spec, group_size=32)
    assert weights.spec.layers == spec.layers
    route, loads = functions.route, []

    def counting_route(logits, routing):
        chosen, shares = route(logits, routing)
        loads.append(chosen.flatten().bincount(minlength=logits.shape[-1]).float())
        return chosen, shares

    monkeypatch.setattr(functions, "route", counting_route)
    limits = Limits(max_rows=256, max_positions=256, pages=8)
    runner = DeviceRunner(DecoderGraph(spec), weights, ReferenceBackend(), limits)
    logits = logits_of(SimpleNamespace(runner=runner), list(range(256)))
    assert logits.isfinite().all() and logits.std() > 0.1
    assert len(loads) == sum(isinstance(block, MixtureOfExperts) for block in spec.blocks)
    assert all(load.max() < 2 * load.mean() and load.min() > load.mean() / 3 for load in loads)
