"""Which models stay loaded and who waits, with workers that the tests step by hand."""

import asyncio
import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.modules.engine.errors import EngineUnavailable, LoadFailed, LoadInterrupted
from halfbyte.modules.engine.process import gpu_reports, wire
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.process.needs import Needs
from halfbyte.modules.engine.request import Request
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.rank_info import RankInfo
from tests.engine.fake_machine import FakeMachine, InlineExecutor, settle

NEEDS = {
    "a": Needs("generate", 4),
    "b": Needs("generate", 3),
    "c": Needs("generate", 6),
    "e": Needs("embed", 1),
    "f": Needs("embed", 2),
    "r": Needs("rerank", 1),
}
NAMES = st.sampled_from(list(NEEDS))


def options(name):
    return LoadOptions(model=name, model_dir=Path())


class Bench:
    def __init__(self, patch, max_models=None, **machine):
        self.machine = FakeMachine(patch, needs=lambda options: NEEDS[options.model], **machine)
        self.engine = EngineClient(max_models=max_models)

    async def ask(self, name=None):
        """The model that answers."""
        events = self.engine.generate_many(Request("Hi"), model=name and options(name))
        return [event async for _, event in events][0].model  # noqa: RUF015

    async def begin(self, work):
        task = asyncio.create_task(work)
        await settle()
        return task

    async def finish(self, name):
        self.machine.process(name).finish_request()
        await settle()

    async def with_loaded(self, names):
        """Loads them in order, and then leaves the workers to the test."""
        assert [await self.ask(name) for name in names] == list(names)
        self.machine.stepped = True


def run(scenario, **arguments):
    async def main():
        asyncio.get_running_loop().set_default_executor(InlineExecutor())
        bench = Bench(patch, **arguments)
        try:
            await asyncio.wait_for(scenario(bench), 60)
        finally:
            bench.machine.on_stop = lambda process: None
            await bench.engine.close()
        assert not bench.machine.processes

    with pytest.MonkeyPatch.context() as patch:
        asyncio.run(main())


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(NAMES, max_size=14), st.none() | st.integers(1, 4), st.integers(5, 18))
def test_requests_one_by_one_leave_what_a_plain_lru_list_would(names, max_models, memory):
    async def scenario(bench):
        expected, loads = [], 0
        for name in names:
            if name not in expected:
                loads += 1
                if max_models is None:
                    expected = [each for each in expected if NEEDS[each].task != NEEDS[name].task]
                while expected and (
                    len(expected) == max_models
                    or sum(NEEDS[each].memory_bytes for each in (*expected, name)) > memory
                ):
                    expected.pop(0)
            expected = [*(each for each in expected if each != name), name]
            assert await bench.ask(name) == name
            assert (bench.machine.names, len(bench.machine.started)) == (sorted(expected), loads)

    run(scenario, max_models=max_models, memory_bytes=memory)


STEPS = st.one_of(
    st.tuples(st.just("ask"), NAMES),
    st.tuples(st.sampled_from(["advance", "advance", "advance", "cancel", "crash"]), st.integers(0, 5)),
)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(STEPS, min_size=8, max_size=40), st.none() | st.integers(1, 4), st.integers(6, 18), NAMES)
def test_in_any_order_no_busy_model_leaves_the_limits_hold_and_everyone_is_answered(
    steps, max_models, memory, broken
):
    async def scenario(bench):
        machine, asked, crashed, faults = bench.machine, [], set(), []
        machine.broken = {broken} - {"a", "e"}

        def check_start(process):
            tasks = [NEEDS[name].task for name in machine.names]
            is_over = len(tasks) > (max_models or len(set(tasks))) or machine.used() > memory
            if is_over or [each for each in machine.processes if not each.is_loaded] != [process]:
                faults.append(f"{machine.names} are in memory")

        def advance(process):
            if not process.is_loaded:
                process.finish_loading()
            elif process.open:
                process.finish_request()

        machine.on_start = check_start
        machine.on_stop = lambda each: (each.open or not each.is_loaded) and faults.append("a busy one left")
        for action, which in steps:
            if action == "ask":
                asked.append((which, asyncio.create_task(bench.ask(which))))
            elif action == "cancel" and asked:
                asked[which % len(asked)][1].cancel()
            elif action == "advance" and machine.processes:
                advance(machine.processes[which % len(machine.processes)])
            elif action == "crash" and machine.processes:
                process = machine.processes[which % len(machine.processes)]
                crashed.add(process.options.model)
                process.exit(-9)
            await settle()
        while working := [each for each in machine.processes if each.open or not each.is_loaded]:
            advance(working[0])
            await settle()

        assert not faults and bench.engine.open_requests == 0
        for name, task in asked:
            if not task.cancelled():
                with contextlib.suppress(*[EngineUnavailable] * (name in crashed | machine.broken)):
                    assert task.result() == name

    run(scenario, max_models=max_models, memory_bytes=memory, stepped=True)


@pytest.mark.parametrize(("max_models", "memory"), [(2, 99), (3, 9)])
def test_models_that_are_never_idle_do_not_starve_a_request_that_needs_a_place(max_models, memory):
    async def scenario(bench):
        await bench.with_loaded("ab")
        tasks = [await bench.begin(bench.ask(name)) for name in "aabbc"]
        for name in "abab":  # each of its clients asks again before it has its answer
            tasks.append(await bench.begin(bench.ask(name)))
            await bench.finish(name)
        assert bench.machine.names == ["b", "c"]
        bench.machine.process("c").finish_loading()
        await settle()
        await bench.finish("c")
        assert tasks[4].result() == "c"

    run(scenario, max_models=max_models, memory_bytes=memory)


def test_an_idle_model_leaves_before_a_busy_one_that_was_asked_earlier():
    async def scenario(bench):
        await bench.with_loaded("ab")
        tasks = [await bench.begin(bench.ask(name)) for name in "ab"]
        await bench.finish("b")
        tasks.append(await bench.begin(bench.ask("c")))
        assert bench.machine.names == ["a", "c"]

    run(scenario, max_models=2)


def test_an_embedder_loads_and_answers_while_one_chat_model_waits_for_another():
    async def scenario(bench):
        await bench.with_loaded("a")
        first, second, embedding = [await bench.begin(bench.ask(name)) for name in "abe"]
        bench.machine.process("e").finish_loading()
        await settle()
        await bench.finish("e")
        assert (embedding.result(), first.done(), second.done()) == ("e", False, False)

    run(scenario)


def test_a_held_model_answers_its_holder_past_a_request_that_waits_for_its_place():
    async def scenario(bench):
        async with bench.engine.hold(options("e")) as held:
            waiting = await bench.begin(bench.ask("f"))
            assert (await held.tokenize(""), held.info.name, waiting.done()) == ("e", "e", False)
        assert await waiting == "f"

    run(scenario)


@pytest.mark.parametrize(("max_models", "default"), [(None, "c"), (1, "c"), (2, "a"), (3, "a")])
def test_a_request_changes_the_default_only_where_chat_models_have_one_place(max_models, default):
    async def scenario(bench):
        for name in "abce":
            await bench.ask(name)
        assert bench.engine.info.name == await bench.ask() == default

    run(scenario, max_models=max_models)


def test_a_load_changes_the_default_and_takes_a_model_that_is_in_memory_as_it_is():
    async def scenario(bench):
        engine = bench.engine
        for name in "aba":
            await engine.load(options(name))
            assert await bench.ask() == name
        assert [each.model for each in bench.machine.started] == bench.machine.names == ["a", "b"]
        await engine.load(replace(options("b"), bits=4))
        assert (engine.options.bits, bench.machine.names) == (4, ["a", "b"])
        engine.pool.make_default("a")
        assert await bench.ask() == "a" and len(bench.machine.started) == 3
        engine.pool.make_default("b")
        await engine.unload("b")
        assert await bench.ask() == "a" and bench.machine.names == ["a"]

    run(scenario, max_models=2)


@pytest.mark.parametrize(("max_models", "broken"), [(None, "f"), (None, "b"), (2, "b")])
def test_what_made_way_for_a_load_that_fails_comes_back(max_models, broken):
    async def scenario(bench):
        await bench.ask("a"), await bench.ask("e")
        bench.machine.broken = {broken}
        with pytest.raises(LoadFailed, match="is broken"):
            await bench.engine.load(options(broken))
        await settle()
        assert (bench.machine.names, bench.engine.info.name) == (["a", "e"], "a")

    run(scenario, max_models=max_models)


def test_a_load_ends_one_that_has_not_finished_and_takes_over_its_requests():
    async def scenario(bench):
        await bench.with_loaded("a")
        first, asking = await bench.begin(bench.engine.load(options("b"))), await bench.begin(bench.ask())
        bench.machine.stepped = False
        await bench.engine.load(options("c"))
        assert (await asking, type(first.exception())) == ("c", LoadInterrupted)

    run(scenario)


def test_a_crash_touches_no_other_model():
    async def scenario(bench):
        await bench.with_loaded("ae")
        chat, embedding = [await bench.begin(bench.ask(name)) for name in "ae"]
        bench.machine.process("e").exit(-9)
        await settle()
        await bench.finish("a")
        assert chat.result() == "a" and "was killed" in str(embedding.exception())
        assert [each.model for each in bench.machine.started] == list("aee")

    run(scenario)


def test_a_worker_that_cannot_start_is_a_failed_load():
    async def spawn():
        raise OSError(24, "Too many open files")

    async def scenario(bench):
        Worker.spawn = staticmethod(spawn)  # the machine's own patch undoes this
        with pytest.raises(LoadFailed, match="could not start: Too many open files"):
            await bench.engine.load(options("a"))

    run(scenario)


def test_draining_waits_for_every_model_and_refuses_the_queue():
    async def scenario(bench):
        await bench.with_loaded("ae")
        chat, embedding, queued = [await bench.begin(bench.ask(name)) for name in "aef"]
        draining = await bench.begin(bench.engine.pool.drain())
        await bench.finish("a")
        assert "shutting down" in str(queued.exception()) and not draining.done()
        await bench.finish("e")
        assert (chat.result(), embedding.result(), draining.done()) == ("a", "e", True)

    run(scenario)


def test_the_ranks_of_torchrun_get_one_chat_model_at_a_time():
    async def scenario(bench):
        ranks = RankInfo(
            rank=0, ranks=2, local_rank=0, local_ranks=1, store_host="h", store_port=1, store_prefix=""
        )
        for name in "ab":
            await bench.engine.load(replace(options(name), rank_info=ranks))
        await bench.ask("e")
        assert bench.machine.names == ["b", "e"]

    run(scenario, max_models=4)


def test_a_chat_model_needs_room_on_the_gpu_and_an_embedder_does_not():
    async def scenario(bench):
        for name, staying in [("a", "a"), ("b", "ab"), ("f", "abf"), ("c", "cf")]:
            await bench.ask(name)
            assert bench.machine.names == list(staying)

    run(scenario, max_models=9, gpu_bytes=7)


def test_a_worker_reports_the_gpus_that_it_uses(monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 3,
        memory_reserved=[5, 0, 2].__getitem__,
        mem_get_info=[(10, 16), (16, 16), (1, 16)].__getitem__,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(gpu_reports.threading.Thread, "start", lambda thread: None)
    reports = []
    gpu_reports.report_gpu_memory(reports.append)
    assert reports == [wire.GpuMemory(held_bytes=7, free_bytes=11)]
