"""The emulation can fail: each of these faults, planted in the real code, is caught."""

from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import linear_op, random_weight, relative_error, run_rows
from tests.kernels.cuda.emulator import EmulatedGpu, EmulationError

pytestmark = pytest.mark.slow


def error_with(compiler, **options):
    op, x = linear_op(random_weight(200, 1664, group_size=128)), torch.randn(3, 1664)
    actual = run_rows(CudaBackend(EmulatedGpu(compiler, **options)), op, x)
    return relative_error(actual, run_rows(ReferenceBackend(), op, x))


def in_the_product(old, new):
    def edit(source):
        if "multiply_stage" not in source:
            return source
        assert source.count(old) == 1
        return source.replace(old, new)

    return edit


def of_the_product(change):
    return lambda launch: replace(launch, **change(launch)) if launch.kernel == "product" else launch


@pytest.mark.parametrize("reverse", [False, True])
def test_without_a_fault_it_passes_in_either_order(compiler, reverse):
    assert error_with(compiler, reverse=reverse) < 2e-3


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("barrier", ["__syncthreads();  // this stage", "__syncthreads();  // every warp"])
def test_a_dropped_barrier(compiler, barrier, reverse):
    with pytest.raises(EmulationError, match="race on shared memory"):
        error_with(compiler, edit_source=in_the_product(barrier, "//"), reverse=reverse)


def test_a_swapped_nibble(compiler):
    swap = in_the_product(">> (8 * lower)", ">> (8 - 8 * lower)")
    assert error_with(compiler, edit_source=swap) > 0.1


def test_a_wait_for_too_few_copies(compiler):
    with pytest.raises(EmulationError, match=r"race on shared memory|never waited for"):
        error_with(compiler, edit_source=in_the_product("<SLOTS - 2>", "<SLOTS - 1>"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2 * 128 + 16;", "2 * 128 + 8;", "misaligned"),
        ("    __threadfence();\n    __syncthreads();", "__syncthreads();", "without a fence"),
    ],
)
def test_what_only_hardware_would_punish(compiler, old, new, message):
    with pytest.raises(EmulationError, match=message):
        error_with(compiler, edit_source=in_the_product(old, new))


def test_a_grid_that_is_too_small(compiler):
    op, x = linear_op(random_weight(200, 128)), torch.randn(65, 128)
    gpu = EmulatedGpu(compiler, edit_launch=of_the_product(lambda launch: {"grid": (1, launch.grid[1])}))
    assert relative_error(run_rows(CudaBackend(gpu, 65), op, x), run_rows(ReferenceBackend(), op, x)) > 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda launch: {"arguments": (*launch.arguments[:5], 3, *launch.arguments[6:])},
            "out of bounds",
        ),  # tiles
        (lambda launch: {"grid": (0, 1, 1)}, "cannot be launched"),
        (lambda launch: {"shared_bytes": launch.shared_bytes // 2}, "out of bounds"),
        (
            lambda launch: {"arguments": (launch.arguments[0].float(), *launch.arguments[1:])},
            "but was passed",
        ),
    ],
)
def test_a_wrong_launch(compiler, change, message):
    with pytest.raises(EmulationError, match=message):
        error_with(compiler, edit_launch=of_the_product(change))
