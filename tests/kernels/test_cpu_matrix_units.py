"""AMX and i8mm give the very bits of the vector kernels, which also take a tile of too few rows."""

import pytest
import torch

from tests.kernels.cases import linear_op, random_weight, run_rows
from tests.kernels.table_weights import FORMS, random_table_weight


def assert_same(backends, op, inputs):
    x = torch.randn(192, inputs) * torch.rand(inputs).pow(4)
    for rows in (7, 8, 15, 16, 17, 41, 192):
        assert torch.equal(*(run_rows(backend, op, x[:rows]) for backend in backends))


@pytest.mark.parametrize("form", FORMS)
def test_weights_with_a_table(with_and_without_unit, form):
    assert_same(with_and_without_unit, linear_op(random_table_weight(form, 130, 288), bias=True), 288)


@pytest.mark.parametrize("bits", [2, 3, 4, 8, 16])
@pytest.mark.parametrize(("group_size", "act_order"), [(64, False), (24, True)])
def test_weights_with_zero_points(with_and_without_unit, bits, group_size, act_order):
    assert_same(with_and_without_unit, linear_op(random_weight(130, 192, bits, group_size, act_order)), 192)
