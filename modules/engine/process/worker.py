"""The engine's process: loads one model, then takes commands on stdin and reports on stdout."""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import BinaryIO, NamedTuple, NoReturn

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.task import Task, wrong_task
from halfbyte.modules.engine.cache.disk.opening import open_store
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.embedding.core import EmbeddingEngine
from halfbyte.modules.engine.embedding.request import Embeddings, Ranking
from halfbyte.modules.engine.embedding.steps import Job
from halfbyte.modules.engine.errors import GenerationError, RequestError
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.generation import Generation
from halfbyte.modules.engine.process import wire
from halfbyte.modules.engine.process.gpu_reports import report_gpu_memory
from halfbyte.modules.engine.process.lanes import SWITCH_SECONDS, Lanes
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import LoadPlan, plan_load

logger = logging.getLogger("halfbyte.modules.engine.process.worker")  # __name__ is "__main__" here

SEQUENCES = 16  # KV pages for this many full contexts, if memory allows
# Each report wakes the front process and its client, which take cores from the kernels' threads.
# So tokens that come faster than a screen refreshes are sent together.
REPORT_SECONDS = 0.02
STACK_BYTES = 8 * 2**20  # llguidance recurses along a grammar
# The methods that only one kind of model has, and those of them whose work is done in steps.
TASKS: Mapping[wire.Method, Task] = {
    "prepare": "generate",
    "render": "generate",
    "choose_adapter": "generate",
    "embed": "embed",
    "rerank": "rerank",
}
QUEUED = ("prepare", "embed", "rerank")


Work = list[Generation] | Job  # for the engine's queue
Outcome = Work | wire.Answer | HalfbyteError


class Prepared(NamedTuple):
    """The outcome of a Job, from the thread that worked on it."""

    ids: range
    result: Outcome


class Channel(logging.Handler):
    """The pipes to the front process. The worker exits as soon as they close, whatever it is doing."""

    def __init__(self) -> None:
        super().__init__()
        self.commands: SimpleQueue[wire.Command | Prepared] = SimpleQueue()
        self._sending = threading.Lock()
        # The pipes move to descriptors of their own, so that nothing a library prints can get into them.
        self._reports = os.fdopen(os.dup(1), "wb")
        commands = os.fdopen(os.dup(0), "rb")
        os.dup2(2, 1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=self._read, args=(commands,), daemon=True).start()

    def send(self, report: wire.Report) -> None:
        try:
            with self._sending:
                self._reports.write(wire.frame(report))
                self._reports.flush()
        except BrokenPipeError:
            _exit(0)

    def give_up(self, error: HalfbyteError) -> NoReturn:
        """Reports a fatal error and exits, from any thread. Open requests end with this error."""
        self.send(wire.NotLoaded(str(error)))
        _exit(1)

    def emit(self, record: logging.LogRecord) -> None:
        # Only text is sent: an argument or a traceback may not pickle, or may need torch to unpickle.
        fields = {key: getattr(record, key) for key in ("name", "levelno", "levelname", "created")}
        self.send(wire.Log({**fields, "msg": self.format(record)}))

    def _read(self, pipe: BinaryIO) -> None:
        try:
            while header := pipe.read(wire.LENGTH.size):
                self.commands.put(pickle.loads(pipe.read(*wire.LENGTH.unpack(header))))
        finally:
            _exit(0)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the front process decides when to stop
    sys.setswitchinterval(SWITCH_SECONDS)
    threading.stack_size(STACK_BYTES)
    channel = Channel()
    command = channel.commands.get()
    assert isinstance(command, wire.Load)
    logging.getLogger().addHandler(channel)
    logging.getLogger("halfbyte").setLevel(command.log_level)
    logging.captureWarnings(True)
    try:
        engine = _load(command.options, channel)
    except Exception as error:
        logger.debug("Loading failed", exc_info=True)
        unforeseen = f"{command.options.model} did not load ({error!r}); --verbose shows where"
        channel.send(wire.NotLoaded(str(error) if isinstance(error, HalfbyteError) else unforeseen))
        _exit(1)
    try:
        Loop(engine, channel, command.options.model).run()
    except HalfbyteError as error:
        channel.give_up(error)
    except Exception:
        logger.exception("The engine failed")
        _exit(1)


def _load(options: LoadOptions, channel: Channel) -> Engine | EmbeddingEngine:
    # These take seconds to import, and by now the worker can already notice that its parent has gone.
    gc.disable()  # they make many objects and no garbage, so collecting would only add half a second
    import torch

    from halfbyte.loaders.sources.locate import as_listed, locate_model
    from halfbyte.modules.model.embedding.load import load_retriever

    gc.freeze()
    gc.enable()
    plan = plan_load(options)
    found = as_listed(locate_model(plan.model.name, plan.model_dirs, plan.model.weights), plan.model_dirs)
    engine: Engine | EmbeddingEngine
    if found.task == "generate":
        engine, info = _load_generator(plan, channel)
    else:
        retriever = load_retriever(plan, found)
        engine, info = EmbeddingEngine(retriever), retriever.info
        if plan.prompt_cache:
            logger.info("--prompt-cache has no effect on %s, which keeps nothing of a text", info.name)
    if any(stage.startswith("cpu") for stage in info.kernels.split(" + ")):
        torch.set_num_threads(1)  # the native kernels have their own threads
    gc.collect()
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers in mid-stream
    report_gpu_memory(channel.send)
    channel.send(wire.Loaded(info))
    return engine


def _load_generator(plan: LoadPlan, channel: Channel) -> tuple[Engine, ModelInfo]:
    from halfbyte.modules.model.draft import choose_draft, load_draft
    from halfbyte.modules.model.load import load_model

    # A draft comes first, since the model's KV pages take what is left.
    draft = load_draft(plan.draft) if plan.draft else None
    wants_head = bool(plan.speculate) and not draft
    model = load_model(plan, sequences=SEQUENCES, draft_head=wants_head, on_loss=channel.give_up)
    engine = Engine(
        model.runner,
        model.tokenizer,
        name=model.info.name,
        speculate=plan.speculate,
        draft=choose_draft(draft, model) if plan.speculate else None,
        sampling_defaults=model.info.sampling_defaults,
        chat_defaults=model.info.chat_defaults,
        context_advice=model.info.context_advice,
        tower=model.tower,
        adapters=model.adapters,
        default_adapter=plan.lora,
        disk=open_store(plan.prompt_cache, model) if plan.prompt_cache else None,
    )
    if defaults := model.info.sampling_defaults:
        logger.info("The model's sampling defaults: %s", ", ".join(f"{k} {v}" for k, v in defaults.items()))
    logger.info("KV budget: %d tokens, %d MiB", engine.pool.pages * PAGE_TOKENS, engine.cache_bytes >> 20)
    return engine, model.info


class Loop:
    """Steps the engine. Templates, tokenizing and grammars run in other threads, and stall no stream."""

    def __init__(self, engine: Engine | EmbeddingEngine, channel: Channel, name: str) -> None:
        self._engine = engine
        self._saver = engine.saver if isinstance(engine, Engine) else None
        self._name = name
        self._channel = channel
        # A grammar's size says little of its cost, so those have lanes of their own.
        self._lanes, self._grammar_lanes = Lanes(), Lanes()
        self._preparing: dict[int, Future[None]] = {}
        self._cancelled: set[int] = set()  # while they were being prepared
        self._held: list[tuple[int, wire.Item]] = []
        self._next_report = 0.0

    def run(self) -> NoReturn:
        commands = self._channel.commands
        self._report()
        while True:
            while not self._engine.busy or not commands.empty():
                if commands.empty() and self._saver and self._saver.save_while_idle():
                    continue
                self._obey(commands.get())
                if self._held:
                    self._report()
                    self._next_report = 0.0  # a first token never waits
            events = [(request_id, _item(event)) for request_id, event in self._engine.step()]
            self._held += events
            if time.perf_counter() >= self._next_report or not all(isinstance(e, Delta) for _, e in events):
                self._report()
            if self._saver and isinstance(self._engine, Engine):
                self._saver.save(is_brief=self._engine.decoding > 0 or not self._engine.busy)

    def _report(self) -> None:
        self._channel.send(
            wire.Events([(id_, wire.pack(item)) for id_, item in self._held], self._engine.take_activity())
        )
        if self._held:
            self._held, self._next_report = [], time.perf_counter() + REPORT_SECONDS

    def _obey(self, command: wire.Command | Prepared) -> None:
        match command:
            case wire.Job():
                lanes = self._grammar_lanes if command.has_grammar else self._lanes
                future = lanes.submit(len(command.arguments), lambda: self._prepare(command))
                self._preparing |= dict.fromkeys(command.ids, future)
            case wire.Cancel(request_id, abandoned) if request_id in self._preparing:
                if abandoned and self._preparing[request_id].cancel():
                    del self._preparing[request_id]
                    self._cancelled.discard(request_id)
                else:
                    self._cancelled.add(request_id)
            case wire.Cancel(request_id):
                self._held += [(request_id, event) for event in self._engine.cancel(request_id)]
            case wire.Stop():
                if self._saver:
                    self._saver.finish()
                _exit(0)
            case Prepared(ids, result):
                self._held += zip(ids, self._admit(result), strict=False)
                for request_id in ids:
                    del self._preparing[request_id]
                    if request_id in self._cancelled:
                        self._cancelled.remove(request_id)
                        self._obey(wire.Cancel(request_id))

    def _admit(self, result: Outcome) -> Sequence[wire.Item]:
        """What can be reported at once."""
        if isinstance(result, list):
            assert isinstance(self._engine, Engine)
            return self._engine.admit(result)
        if isinstance(result, Job):
            assert isinstance(self._engine, EmbeddingEngine)
            self._engine.admit(result)
            return []
        return [result]

    def _call(self, job: wire.Job) -> Work | wire.Answer:
        engine = self._engine
        task = engine.task if isinstance(engine, EmbeddingEngine) else "generate"
        if (wanted := TASKS.get(job.method, task)) != task:
            raise RequestError(wrong_task(self._name, task, wanted), "model")
        method, arguments = getattr(engine, job.method), pickle.loads(job.arguments)
        return method(job.ids.start, *arguments) if job.method in QUEUED else wire.Answer(method(*arguments))

    def _prepare(self, job: wire.Job) -> None:
        result: Outcome
        try:
            result = self._call(job)
        except HalfbyteError as error:
            result = error
        except BaseException as error:  # a panic in a Rust library is no Exception, and must be answered too
            logger.exception("A request could not be started")
            result = GenerationError(f"The request could not be started: {error!r}")
        self._channel.commands.put(Prepared(job.ids, result))


def _item(event: wire.Item | Embeddings | Ranking) -> wire.Item:
    return wire.Answer(event) if isinstance(event, Embeddings | Ranking) else event


def _exit(status: int) -> NoReturn:
    """Skips Python's clean-up, which would wait for kernels and downloads on other threads."""
    os._exit(status)


if __name__ == "__main__":
    main()
