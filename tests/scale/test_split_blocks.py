"""Every kind of block, split among ranks that are threads, against the whole model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from threading import Barrier

import numpy as np
import pytest
import torch

from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.ops import Callback
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.loaders.blocks import DeltaNet, MixtureOfExperts, ShortConvolution
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.random_weights import RandomWeights, shape_spec
from halfbyte.loaders.spec import LayerSpec
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.parallel.rank import pack_batch, unpack_batch
from halfbyte.modules.model.parallel.shard import ShardedGraph, ShardedWeights
from halfbyte.modules.model.parallel.split import split, split_block
from tests.scale.steps import LIMITS, lazy_model, logits_of_steps
from tests.shared import shared_path
from tests.tiny_models import logit_error

SLOW_CASES = "gemma2", "granitemoe", "lfm2", "qwen3_5-wide-Q4_K_M.gguf", "qwen3_moe-wide-Q4_K_M.gguf"
DELTA_NET = DeltaNet(key_heads=5, value_heads=10, key_dim=16, value_dim=16, taps=4)
EXPERTS = MixtureOfExperts(num_experts=4, num_experts_per_tok=2, intermediate_size=96)


def logits_of_ranks(spec, weights, ranks, multiple=1, backend=ReferenceBackend):
    barrier, posted = Barrier(ranks, timeout=60), [None] * ranks

    def exchange(rank, combine, values):
        posted[rank] = values.clone()
        barrier.wait()
        values.copy_(combine(posted))
        barrier.wait()

    def runner(shard):
        collectives = (partial(exchange, shard.rank, combine) for combine in (lambda every: every[0], sum))
        return DeviceRunner(
            ShardedGraph(shard, *collectives), ShardedWeights(weights, shard), backend(), LIMITS
        )

    with ThreadPoolExecutor(ranks) as pool:
        return torch.cat(
            list(pool.map(logits_of_steps, list(map(runner, split(spec, ranks, multiple))))), dim=1
        )


@pytest.mark.parametrize(
    "case",
    [
        "gemma4",
        "gemma4-moe",
        "gpt_oss",
        "qwen3_next",
        *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES),
    ],
)
def test_two_ranks_give_one_ranks_logits(case):
    model = lazy_model(shared_path("families") / case)
    whole = logits_of_steps(model.runner(ReferenceBackend(), LIMITS))
    assert logit_error(logits_of_ranks(model.spec, model.weights(), 2, model.input_multiple), whole) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4-moe", "qwen3_5_moe"])
def test_the_native_kernels_run_the_shards(case):
    model = lazy_model(shared_path("families") / case)
    actual = logits_of_ranks(model.spec, model.weights(), 2, backend=lambda: CpuBackend(1))
    assert logit_error(actual, logits_of_steps(model.runner(CpuBackend(1), LIMITS))) < 4e-3


@pytest.mark.parametrize(
    "mixer", [DELTA_NET, replace(DELTA_NET, cycled=True), ShortConvolution(channels=64, taps=3, bias=True)]
)
def test_uneven_shares_of_act_order_weights(mixer):
    spec = replace(shape_spec("llama-tiny"), layers=(LayerSpec(mixer, EXPERTS),))
    weights = RandomWeights(spec, 4, 32, True)
    whole = logits_of_steps(DeviceRunner(DecoderGraph(spec), weights, ReferenceBackend(), LIMITS))
    assert logit_error(logits_of_ranks(spec, weights, 3), whole) < 1e-4


@pytest.mark.parametrize(("case", "count"), [("qwen3_5_moe", 2), ("gemma4", 2), ("gemma4-moe", 3)])
def test_a_layer_has_no_more_sums_than_it_needs(case, count):
    model = lazy_model(shared_path("families") / case)
    shard = split(model.spec, 2)[1]
    ops = ShardedGraph(shard, None, None).layer_ops(0, ShardedWeights(model.weights(), shard).layer(0))
    assert sum(isinstance(op, Callback) for op in ops) == count


@pytest.mark.parametrize(
    ("block", "ranks", "message"),
    [
        (DELTA_NET, 6, "5 DeltaNet key heads; use from 1 to 5"),
        (replace(DELTA_NET, cycled=True), 2, r"5 DeltaNet key heads of 16 dimensions.*; use 1 \("),
        (EXPERTS, 4, "3 groups of 32 columns in an expert; use from 1 to 3"),
        (ShortConvolution(channels=64, taps=3), 3, "2 groups of 32 convolution channels"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(block, ranks, message):
    with pytest.raises(LoadError, match=message):
        split_block(block, ranks, 32)


def test_other_ranks_get_a_batchs_window_pages_and_slots():
    batch = Batch.of(
        [Span([5, 6, 7], 62, [1, 2, 3], 2, [0, 8, 9], 4, {1: 2, 2: 4}), Span([8], 0, [4], 0, [7], 1)]
    )
    received = unpack_batch(bytearray(pack_batch(batch)))
    for field in fields(Batch):
        assert np.array_equal(getattr(received, field.name), getattr(batch, field.name)), field.name
