"""The search for a group's grid, natively and in torch, against trying one weight at a time."""

import pytest
import torch

from halfbyte.kernels.grid_search import Trials, search_grids

TABLES = [
    range(-8, 8),
    range(4),
    range(-128, 128),
    (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 113),
]


def make_trials(inputs, outputs, grids, table, feedback=True):
    table = torch.tensor(table, dtype=torch.float32)
    scales = torch.randn(grids, outputs) * 4 / (table[-1] - table[0])
    scales[0, 0] = 0
    spread = torch.randn(inputs, inputs).triu(1) / 4 if feedback else None
    offsets = torch.randn(grids, outputs) / 4
    return Trials(torch.randn(inputs, outputs), torch.rand(inputs), spread, scales, offsets, table)


def one_at_a_time(trials, scales, offsets):
    """The weights, errors and loss on grids [..., outputs]."""
    values = [row.expand_as(scales).double() for row in trials.values]
    entries, weights, errors = trials.table * scales[..., None] + offsets[..., None], [], []
    for index in range(len(values)):
        nearest = (entries - values[index][..., None]).abs().argmin(-1, keepdim=True)
        weights.append(entries.gather(-1, nearest)[..., 0])
        errors.append(values[index] - weights[-1])
        for later in range(index + 1, len(values)) if trials.spread is not None else ():
            values[later] = values[later] - trials.spread[index, later] * errors[-1]
    loss = sum(cost * error.square() for cost, error in zip(trials.costs, errors, strict=True))
    return torch.stack(weights), torch.stack(errors).float(), loss


def check(search, trials):
    found = search(trials)
    weights, errors, loss = one_at_a_time(trials, found.scales, found.offsets)
    torch.testing.assert_close(trials.table[found.codes.long()] * found.scales + found.offsets, weights)
    torch.testing.assert_close(found.errors, errors, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(loss, one_at_a_time(trials, trials.scales, trials.offsets)[2].amin(0))


@pytest.mark.parametrize(
    ("inputs", "outputs", "grids", "table"),
    list(zip([16, 1, 9, 20], [17, 3, 16, 35], [9, 1, 8, 3], TABLES, strict=True)),
)
@pytest.mark.parametrize("feedback", [False, True])
def test_the_best_grid_is_found(backend, inputs, outputs, grids, table, feedback):
    trials = make_trials(inputs, outputs, grids, table, feedback)
    check(backend.search_grids, trials)
    check(search_grids, trials)


def test_sizes_that_disagree_are_refused(backend):
    trials = make_trials(4, 3, 2, TABLES[0])
    for wrong in ({"spread": torch.eye(3)}, {"offsets": torch.ones(1, 3)}, {"costs": torch.ones(5)}):
        with pytest.raises(ValueError, match="wrong size"):
            backend.search_grids(trials._replace(**wrong))
