"""The worker process's life. All but the last test run it on a stand-in model, which loads at once."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from halfbyte.modules.engine.errors import EngineUnavailable, GenerationError, LoadFailed
from halfbyte.modules.engine.events import Delta, Finished
from halfbyte.modules.engine.process import handle, pool, watchdog
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.request import Request
from halfbyte.modules.model.options import LoadOptions, PromptCache
from tests.server_process import CHECKOUT, PATIENCE_SECONDS, wait_until

pytestmark = pytest.mark.slow

ENDLESS = Request("Hello", ignore_eos=True)
SHORT = Request("Hello", max_tokens=50, ignore_eos=True)
A, B, ABSENT = (LoadOptions(model=name, model_dir=Path()) for name in ("a", "b", "absent"))

PARENT = """
import asyncio, pathlib, sys
from halfbyte.modules.api.app import create_app
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Request
from halfbyte.modules.model.options import LoadOptions

async def main():
    engine = EngineClient()
    await engine.load(LoadOptions(model=sys.argv[1], model_dir=pathlib.Path()))
    [event async for event in engine.generate(Request("Hello", max_tokens=2, logprobs=1))]
    await engine.render(Request("Hello"))
    print(engine.worker_pid, *{"torch", "transformers"} & set(sys.modules), flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def quick_worker(monkeypatch):
    async def spawn():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.engine.quick_worker", cwd=CHECKOUT, **pipes
        )

    monkeypatch.setattr(Worker, "spawn", staticmethod(spawn))


def with_engine(scenario, **settings):
    async def main():
        engine = EngineClient(**settings)
        try:
            await asyncio.wait_for(scenario(engine), PATIENCE_SECONDS)
        finally:
            await engine.close()

    asyncio.run(main())


async def interrupted(engine, interrupt):
    """The error of a request that is open when `interrupt` is awaited."""
    async with aclosing(engine.generate(ENDLESS)) as events:
        await anext(events)
        await interrupt()
        with pytest.raises(EngineUnavailable) as error:
            [event async for event in events]
    return str(error.value)


async def answer(engine, model=None):
    """The name of the model that completes a short request."""
    started, *_, finished = [event async for _, event in engine.generate_many(SHORT, model=model)]
    assert finished.timings.predicted_n == 50
    return started.model


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_an_unload_finishes_the_prompt_cache_and_the_next_load_reuses_it(tmp_path):
    async def scenario(engine):
        reused = []
        for _ in range(2):
            await engine.load(replace(A, prompt_cache=PromptCache(tmp_path, 2**20)))
            *_, finished = [event async for event in engine.generate(Request("a" * 650, max_tokens=1))]
            await engine.unload()
            reused.append(finished.timings.cache_n)
        assert reused == [0, 640]

    with_engine(scenario)


def test_a_worker_ignores_ctrl_c_and_comes_back_after_its_death_has_failed_open_requests(caplog):
    caplog.set_level(logging.INFO, "halfbyte")

    async def scenario(engine):
        assert (await engine.load(A)).name == "a"
        os.kill(engine.worker_pid, signal.SIGINT)
        await answer(engine)
        assert caplog.messages[-1].startswith("Output generated in")

        async def kill():
            os.kill(engine.worker_pid, signal.SIGKILL)

        assert "killed" in await interrupted(engine, kill)
        assert (engine.state, engine.info) == ("loading", None)
        await until(lambda: engine.state == "ready")

        worker = psutil.Process(engine.worker_pid)
        assert "unloaded" in await interrupted(engine, engine.unload)
        assert engine.state == "empty" and not worker.is_running() and engine.open_requests == 0

    with_engine(scenario)


def test_a_failed_load_says_why_and_the_previous_model_answers():
    async def scenario(engine):
        with pytest.raises(LoadFailed, match="no model 'absent'"):
            await engine.load(ABSENT)
        with pytest.raises(EngineUnavailable, match="no model 'absent'"):
            await answer(engine)
        await engine.load(A)
        work = engine.load(ABSENT), answer(engine), answer(engine, ABSENT)
        load, meanwhile, named = await asyncio.gather(*work, return_exceptions=True)
        assert (type(load), meanwhile, type(named)) == (LoadFailed, "a", EngineUnavailable)
        await until(lambda: engine.state == "ready")
        assert engine.options == A

    with_engine(scenario)


@pytest.mark.parametrize("previous", [None, A])
def test_cancelling_a_load_ends_its_worker(previous):
    async def scenario(engine):
        if previous:
            await engine.load(previous)
        loading = asyncio.create_task(engine.load(B))
        while engine.options != B or not engine.worker_pid:
            await asyncio.sleep(0)
        worker = psutil.Process(engine.worker_pid)
        loading.cancel()
        await asyncio.wait([loading])
        assert not worker.is_running()
        await until(lambda: engine.state == ("ready" if previous else "empty"))
        assert engine.options == previous

    with_engine(scenario)


def test_requests_for_two_models_take_turns_and_each_old_worker_goes_before_the_next_starts():
    async def scenario(engine):
        others = set(psutil.Process().children())
        workers = []
        observers = engine.pool.residency.observers
        observers.append(lambda _: workers.append(len(set(psutil.Process().children()) - others)))
        models = [A, A, B, None, A]
        assert await asyncio.gather(*(answer(engine, model) for model in models)) == list("aabba")
        assert max(workers) == 1

    with_engine(scenario)


def test_a_load_lets_requests_finish_but_not_for_ever(monkeypatch):
    async def scenario(engine):
        await engine.load(A)
        assert (await asyncio.gather(answer(engine), engine.load(B), answer(engine)))[::2] == ["a", "b"]
        monkeypatch.setattr(pool, "DRAIN_SECONDS", 0.05)
        assert "unloaded" in await interrupted(engine, lambda: engine.load(A))

    with_engine(scenario)


def test_an_idle_model_is_unloaded_and_the_next_request_loads_it():
    async def scenario(engine):
        await engine.load(A)
        for _ in range(2):
            worker = psutil.Process(engine.worker_pid)
            await until(lambda worker=worker: not worker.is_running())
            assert (engine.state, engine.info.name) == ("idle", "a")
            assert await answer(engine) == "a"  # which takes longer than the timeout

    with_engine(scenario, idle_seconds=0.03)


@pytest.mark.parametrize("at", [None, Delta])
def test_a_stopped_request_ends_in_finished(at):
    async def scenario(engine):
        await engine.load(A)
        stop = asyncio.Event()
        if at is None:
            stop.set()
        async for event in engine.generate(ENDLESS, stop):
            if isinstance(event, Delta):
                stop.set()
        assert isinstance(event, Finished) and event.reason == "cancelled"

    with_engine(scenario)


def test_a_slow_prompt_stalls_no_other_request():
    async def scenario(engine):
        await engine.load(A)
        slow = asyncio.create_task(engine.tokenize("slow"))
        await answer(engine)
        assert not slow.done()
        slow.cancel()

    with_engine(scenario)


def test_large_prompts_keep_no_short_one_waiting():
    async def scenario(engine):
        await engine.load(A)
        large = [asyncio.create_task(engine.tokenize("slow" * 2**17)) for _ in range(8)]
        choices = asyncio.create_task(anext(engine.generate_many(Request("slow", n=128))))
        await until(lambda: engine.open_requests == 136)
        assert list(await engine.tokenize("ab")) == [97, 98] and await answer(engine) == "a"
        for task in (*large, choices):
            assert task.cancel()

    with_engine(scenario)


def test_a_reader_that_catches_up_lets_other_tasks_run():
    async def scenario(engine):
        await engine.load(A)
        async with aclosing(engine.generate_many(replace(SHORT, n=8, logprobs=1))) as events:
            await anext(events)
            await engine.pool.residency.default.idle.wait()
            other = asyncio.create_task(asyncio.sleep(0))
            async for _ in events:
                time.sleep(0.0001)
            assert other.done()

    with_engine(scenario)


def test_a_reply_that_nobody_reads_is_ended(monkeypatch):
    monkeypatch.setattr(handle, "MAX_UNREAD", 20)

    async def scenario(engine):
        await engine.load(A)
        events = engine.generate(ENDLESS)
        await anext(events)
        await engine.pool.residency.default.idle.wait()
        with pytest.raises(GenerationError, match="20 of its pieces unread"):
            [event async for event in events]

    with_engine(scenario)


@pytest.mark.parametrize("how", ["stopped", "spinning"])
def test_a_worker_that_hangs_is_replaced(monkeypatch, how):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.02)

    async def scenario(engine):
        await engine.load(A)
        hung, request = engine.worker_pid, Request("spin")
        with monkeypatch.context() as impatient:
            impatient.setattr(watchdog, "SILENT_TICKS", 70 if how == "spinning" else 10**9)
            if how == "stopped":
                os.kill(hung, signal.SIGSTOP)
            with pytest.raises(EngineUnavailable, match="gave no answer"):
                [event async for event in engine.generate(request)]
        monkeypatch.setattr(watchdog, "STILL_TICKS", 10**9)
        assert await answer(engine) == "a" and not psutil.pid_exists(hung)

    with_engine(scenario)


def test_the_front_imports_no_torch_and_its_worker_does_not_outlive_it(scripted_model):
    command = [sys.executable, "-P", "-c", PARENT, scripted_model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        try:
            pid, *heavy_modules = parent.stdout.readline().split()
            worker = psutil.Process(int(pid))
        finally:
            parent.kill()

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone)
    assert heavy_modules == []
