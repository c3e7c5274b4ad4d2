"""Workers that live in the test's event loop, on a machine whose memory the test sets."""

import asyncio
import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from halfbyte.modules.engine.events import Activity, Finished, Started, Timings
from halfbyte.modules.engine.process import residency, wire
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.process.needs import needs_of
from halfbyte.modules.model.info import ModelInfo


class FakeProcess:
    """It answers at once, or on a `stepped` machine when the test says so."""

    pid = 0

    def __init__(self, machine):
        self.machine, self.options, self.is_loaded, self.open, self.code = machine, None, False, [], None
        self.stdout, self._gone = asyncio.StreamReader(), asyncio.Event()
        self.stdin = SimpleNamespace(write=self._obey, close=self._close, is_closing=self._gone.is_set)

    def finish_loading(self):
        name, needs = self.machine.name_of(self.options), self.machine.needs_of(self.options)
        if name in self.machine.broken:
            self._send(wire.NotLoaded(f"{name} is broken"))
            return self.exit(1)
        self.is_loaded = True
        sizes = dict.fromkeys(("bits", "group_size", "context_size", "vocab_size", "weight_bytes"), 8)
        words = dict.fromkeys(("family", "format", "kernels"), "fake")
        if self.machine.gpu_bytes and needs.task == "generate":
            self._send(wire.GpuMemory(needs.memory_bytes, self.machine.gpu_bytes - self.machine.used()))
        self._send(wire.Loaded(ModelInfo(name=name, folder=Path(), task=needs.task, **sizes, **words)))

    def finish_request(self):
        job = self.open.pop(0)
        items = [Started(self.options.model, 1, 0), Finished("stop", Timings(0, 1, 1, 1, 1, 1))]
        items = items if job.method == "prepare" else [wire.Answer(self.options.model)]
        self._send(wire.Events([(job.ids.start, item) for item in items], Activity()))

    def exit(self, code):
        if self.code is None:
            self.code = code
            self.machine.processes.remove(self)
            self.stdout.feed_eof()
            self._gone.set()

    async def wait(self):
        await self._gone.wait()
        return self.code

    def _close(self):
        if self.code is None:
            self.machine.on_stop(self)
        self.exit(0)

    def _obey(self, frame):
        match command := pickle.loads(frame[wire.LENGTH.size :]):
            case wire.Load():
                self.options = command.options
                self.machine.started.append(command.options)
                self.machine.on_start(self)
                if not self.machine.stepped:
                    self.finish_loading()
            case wire.Job():
                self.open.append(command)
                if not self.machine.stepped:
                    self.finish_request()
            case wire.Cancel():
                self.open = [job for job in self.open if command.id not in job.ids]

    def _send(self, report):
        self.stdout.feed_data(wire.frame(report))


class InlineExecutor(ThreadPoolExecutor):
    def submit(self, work, *arguments):
        future = Future()
        future.set_result(work(*arguments))
        return future


class FakeMachine:
    def __init__(self, patch, memory_bytes=2**60, needs=needs_of, stepped=False, gpu_bytes=0):
        self.processes, self.started, self.broken = [], [], set()
        self.needs_of, self.stepped, self.gpu_bytes = needs, stepped, gpu_bytes
        self.name_of = lambda options: options.model
        self.on_start = self.on_stop = lambda process: None

        async def spawn():
            self.processes.append(process := FakeProcess(self))
            return process

        patch.setattr(Worker, "spawn", staticmethod(spawn))
        patch.setattr(Worker, "resident_bytes", lambda worker: needs(worker.options).memory_bytes)
        patch.setattr(residency, "available_memory", lambda: memory_bytes - self.used())
        patch.setattr("halfbyte.modules.engine.process.pool.needs_of", needs)

    @property
    def names(self):
        return sorted(process.options.model for process in self.processes)

    def used(self):
        return sum(self.needs_of(each.options).memory_bytes for each in self.processes if each.options)

    def process(self, name):
        return next(each for each in self.processes if each.options.model == name)


async def settle():
    """Lets the event loop do all that it can. With an InlineExecutor, nothing happens anywhere else."""
    for _ in range(60):
        await asyncio.sleep(0)
