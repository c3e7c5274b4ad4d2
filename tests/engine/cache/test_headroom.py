"""Memory that other processes take after the model has loaded."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import PageMemory
from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.engine.cache.headroom import MARGIN_BYTES
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import Overloaded
from halfbyte.modules.engine.events import Finished
from halfbyte.modules.engine.request import Request, Sampling
from tests.engine.cache.strict_runner import KINDS, StrictRunner

PAGE_BYTES = 64 << 20
BLOCK = 4


class Machine(StrictRunner):
    """It has memory for `room` pages beside the margin, and checks that no step takes more."""

    def __init__(self, on_gpu=False, cache=CacheShape(4), promised_pages=0):  # noqa: B008
        super().__init__(cache, StrictRunner.fitted(cache).limits)
        self.room, self.held, self.asked, self._on_gpu = 1000, set(range(BLOCK * on_gpu)), 0, on_gpu
        memory = PageMemory(PAGE_BYTES, self._free_bytes, on_gpu, BLOCK if on_gpu else 1)
        self.limits = replace(self.limits, memories=(memory,), promised_pages=promised_pages)

    def _free_bytes(self):
        self.asked += 1
        return (self.room - len(self.held)) * PAGE_BYTES + MARGIN_BYTES

    def forward(self, batch):
        if self._on_gpu:
            self.held |= set(range((batch.page_table.max() // BLOCK + 1) * BLOCK))
        for pages, last in zip(batch.page_table, batch.positions[batch.starts[1:] - 1], strict=True):
            self.held.update(pages[: last // PAGE_TOKENS + 1].tolist())
        assert len(self.held) <= max(self.room, self.limits.promised_pages)
        return super().forward(batch)


def run(engine, *lengths, first_id=0):
    """The last event of each request, which has so many tokens of prompt and of reply."""
    for index, (prompt, reply) in enumerate(lengths, first_id):
        tokens = (index, *[7] * (prompt - 1))
        engine.submit(index, Request(tokens, max_tokens=reply, sampling=Sampling(temperature=0)))
    last = {}
    while engine.busy:
        last |= dict(engine.step())
    return [last[index] for index in sorted(last)]


@settings(max_examples=25, deadline=None)
@given(
    on_gpu=st.booleans(),
    room=st.sampled_from([4, 8, 12]),
    lengths=st.lists(st.tuples(st.integers(1, 420), st.integers(1, 40)), min_size=1, max_size=5),
)
def test_requests_end_within_the_memory_that_is_left_or_are_refused(on_gpu, room, lengths):
    machine = Machine(on_gpu)
    engine = Engine(machine)
    machine.room = room
    for (prompt, reply), event in zip(lengths, run(engine, *lengths), strict=True):
        assert type(event) is (Finished if prompt + reply - 1 <= room * PAGE_TOKENS else Overloaded)


def test_a_refusal_gives_the_figures_and_passes_when_memory_is_back():
    machine = Machine()
    engine = Engine(machine)
    machine.room = 4
    [error] = run(engine, (1000, 1))
    assert "1,000 tokens, but free memory now holds 128" in str(error) and "unload" in str(error)
    machine.room = 100
    assert isinstance(run(engine, (1000, 1))[0], Finished)


def test_a_context_that_was_asked_for_is_never_refused():
    machine = Machine(promised_pages=32)
    engine = Engine(machine)
    machine.room = 4
    assert isinstance(run(engine, (1000, 1))[0], Finished)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_old_prompts_give_way_before_memory_is_short(on_gpu):
    machine = Machine(on_gpu)
    engine = Engine(machine)
    machine.room = 40
    for index in range(20):
        run(engine, (100, 1), first_id=index)
    assert 4 < len(machine.held) <= 40 - 3 * MARGIN_BYTES // PAGE_BYTES


def test_a_step_that_takes_no_page_asks_nothing_of_the_system():
    machine = Machine()
    run(Engine(machine), (1, 100))
    assert machine.asked <= 1 + len(machine.held)


def test_recurrent_states_run_one_at_a_time_while_memory_is_short():
    machine = Machine(cache=replace(KINDS["recurrent"], state_bytes=4 * PAGE_BYTES))
    engine = Engine(machine)
    machine.room = 7
    assert all(isinstance(event, Finished) for event in run(engine, (5, 5), (5, 5)))
    assert {len(batch.slots) for batch in machine.batches} == {1}


def test_a_draft_model_without_memory_fails_no_request(caplog):
    draft = Machine()
    draft.weight_bytes = 1
    engine = Engine(Machine(), speculate=3, draft=draft)
    draft.room = 1
    assert isinstance(run(engine, (100, 20))[0], Finished)
    assert caplog.text.count("guesses no more") == 1
