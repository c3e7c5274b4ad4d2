"""The planner, as arithmetic."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.kernels.host import GIB
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.model.memory import Footprint
from halfbyte.modules.model.placement import Stage, describe_stages, plan_stages

MODEL = Footprint(inputs=30, layers=(8,) * 10, head=20)  # with 2 for its KV cache, a layer takes 10


@pytest.mark.parametrize(
    ("gpu_bytes", "gpu_layers", "expected"),
    [
        ([], [], [(None, 0, 10)]),
        ([150], [], [(0, 0, 10)]),
        ([150, 150], [], [(0, 0, 10)]),
        ([149], [], [(None, 0, 0), (0, 0, 10)]),
        ([119], [], [(None, 0, 1), (0, 1, 10)]),
        ([29], [], [(None, 0, 10)]),
        ([60, 35], [], [(None, 0, 3), (1, 3, 6), (0, 6, 10)]),
        ([60, 90], [], [(1, 0, 6), (0, 6, 10)]),
        ([0, 150], [], [(1, 0, 10)]),
        ([150], [0], [(None, 0, 10)]),
        ([150], [3], [(None, 0, 7), (0, 7, 10)]),
        ([150], [99], [(0, 0, 10)]),
        ([60, 90], [7], [(None, 0, 3), (1, 3, 6), (0, 6, 10)]),
        ([150, 150], [2, 7], [(None, 0, 3), (1, 3, 8), (0, 8, 10)]),
    ],
)
def test_plans(gpu_bytes, gpu_layers, expected):
    stages = plan_stages(MODEL, [2] * 10, gpu_bytes, gpu_layers)
    assert [(stage.gpu, stage.layers.start, stage.layers.stop) for stage in stages] == expected


@pytest.mark.parametrize(("gpu_bytes", "gpu_layers"), [([60], [5]), ([40, 25], [5]), ([60, 150], [5, 10])])
def test_too_many_layers_are_refused_with_the_number_that_fits(gpu_bytes, gpu_layers):
    with pytest.raises(LoadError, match=r"asks for 5 layers.*at most 4"):
        plan_stages(MODEL, [2] * 10, gpu_bytes, gpu_layers)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.lists(st.integers(0, 200), max_size=4))
def test_everything_has_one_place_and_no_gpu_is_overfull(layers, gpu_bytes):
    model = Footprint(inputs=30, layers=tuple(layers), head=20)
    stages = plan_stages(model, [3] * len(layers), gpu_bytes)
    assert [layer for stage in stages for layer in stage.layers] == list(range(len(layers)))
    assert sum(stage.weight_bytes for stage in stages) == model.total
    assert len({stage.gpu for stage in stages}) == len(stages)
    for stage in stages:
        assert stage.gpu is None or stage.weight_bytes + stage.kv_bytes <= gpu_bytes[stage.gpu]


@pytest.mark.parametrize(
    ("gpu_bytes", "gpu_layers", "first"), [(90, [], 3), (79, [], 10), (150, [7], 3), (150, [5], 10)]
)
def test_a_stage_starts_only_at_a_cut(gpu_bytes, gpu_layers, first):
    cpu, *_ = plan_stages(MODEL, [2] * 10, [gpu_bytes], gpu_layers, cuts=range(5))
    assert cpu.layers == range(first)


def test_each_layer_counts_with_its_own_cache_and_without_the_experts_that_stay_on_the_cpu():
    kv_bytes = [12, 0] * 5
    assert plan_stages(MODEL, kv_bytes, [56])[1] == Stage(0, range(7, 10), 44, 12)
    cpu, gpu = plan_stages(MODEL, kv_bytes, [56], cpu_experts=[6] * 10)
    assert (cpu, gpu) == (Stage(None, range(5), 70, 36), Stage(0, range(5, 10), 30, 24, 30))


def test_the_printed_plan():
    model = Footprint(inputs=GIB, layers=(GIB,) * 4, head=GIB // 2)
    assert describe_stages(plan_stages(model, [GIB // 4] * 4, [3 * GIB, 2 * GIB])) == [
        "CPU: the embeddings, layer 0; 2.00 GiB of weights, 0.25 GiB of KV cache",
        "GPU 1: layer 1; 1.00 GiB of weights, 0.25 GiB of KV cache",
        "GPU 0: layers 2-3, the head; 2.50 GiB of weights, 0.50 GiB of KV cache",
    ]


def test_tied_embeddings_count_once_on_one_device_and_twice_on_two():
    model = Footprint(inputs=20, layers=(8,) * 10, head=20, shared=20)
    assert model.total == 100
    for gpu_bytes, weights in (([], [100]), ([120], [100]), ([119], [28, 92])):
        assert [stage.weight_bytes for stage in plan_stages(model, [2] * 10, gpu_bytes)] == weights
