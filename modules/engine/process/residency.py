"""Which models are loaded: starting, replacing and evicting them, and what follows a failure or a crash."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from halfbyte.kernels.host import available_memory
from halfbyte.loaders.task import Task
from halfbyte.modules.engine.events import Activity
from halfbyte.modules.engine.process.eviction import Resident, choose_evicted
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.process.needs import Needs
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.model.options import LoadOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Room:
    """The models that make way for one that is to load."""

    replaced: list[Supervisor]  # an earlier load of it, or the holder of its task's only place
    evicted: list[Supervisor]  # for --max-models or for memory

    @property
    def leaving(self) -> list[Supervisor]:
        return [*self.replaced, *self.evicted]


class Residency:
    """The pool's models and their workers. Nothing here waits: `Pool` decides when each step may be taken."""

    def __init__(
        self,
        idle_seconds: float | None,
        max_models: int | None,
        on_change: Callable[[], None],
        bring_back: Callable[[Supervisor], None],
    ) -> None:
        self.models: list[Supervisor] = []
        self.default: Supervisor | None = None  # the chat model of the page, and of requests that name none
        self.failure: str | None = None  # why there is no default, if a load failed
        self.observers: list[Callable[[Activity], None]] = []
        self.eviction_observers: list[Callable[[], None]] = []
        self.stopping: set[asyncio.Task[None]] = set()  # of workers that still hold their memory
        self._idle_seconds = idle_seconds
        self._max_models = max_models
        self._on_change = on_change
        self._bring_back = bring_back
        # For a model on its first load: those that it replaced, and the default before it.
        self._fallbacks: dict[Supervisor, tuple[list[Supervisor], Supervisor | None]] = {}

    def named(self, name: str) -> Supervisor | None:
        return next((model for model in self.models if model.serves(name)), None)

    def has_one_place(self, task: Task, options: LoadOptions) -> bool:
        """Whether a model replaces the one of its task. torchrun's ranks follow one model at a time."""
        return self._max_models in (None, 1) or (task == "generate" and options.rank_info is not None)

    def room_for(self, options: LoadOptions, needs: Needs, known: Supervisor | None) -> Room:
        """`known` is the model itself, if it is one of `models` that is to load again."""
        others = [model for model in self.models if model is not known]
        task = needs.task if self.has_one_place(needs.task, options) else None
        replaced = [model for model in others if model.serves(options.model) or model.needs.task == task]
        workers = {model: model.worker for model in others if model.worker}
        if not (staying := [model for model in workers if model not in replaced]):
            return Room(replaced, [])
        # An embedder or a reranker that finds the GPU full runs on the CPU, and the chat model stays.
        gpus = [worker.gpu for worker in workers.values() if worker.gpu]
        if gpus and needs.task == "generate" and not options.cpu_only:
            free = min(gpu.free_bytes for gpu in gpus)
            held = {model: worker.gpu_bytes for model, worker in workers.items()}
        else:
            free = available_memory()
            held = {model: worker.resident_bytes() for model, worker in workers.items()}
        missing = needs.memory_bytes - free - sum(held.get(model, 0) for model in replaced)
        extra = len(staying) + 1 - self._max_models if self._max_models else 0
        residents = {model: Resident(model.is_busy, model.last_used, held[model]) for model in staying}
        return Room(replaced, choose_evicted(residents, extra, missing))

    def clear(self, room: Room, newcomer: str, task: Task) -> None:
        """Stops the workers of those that leave. An evicted model is forgotten, unless its task needs it."""
        for model in room.leaving:
            model.is_returning = False
            if model.worker and model.info is None:
                self.give_up(model)
            self.stop(model)
        for model in room.evicted:
            for observer in self.eviction_observers:
                observer()
            logger.info("Unloaded %s to make room for %s", model.name, newcomer)
            tasks = [task, *(other.needs.task for other in self.models if other is not model)]
            if model is not self.default and (model.needs.task == "generate" or model.needs.task in tasks):
                self.models.remove(model)

    def add(
        self, options: LoadOptions, needs: Needs, replaced: Sequence[Supervisor], is_chosen: bool
    ) -> Supervisor:
        model = Supervisor(options, needs, self._idle_seconds, self._rest)
        model.is_chosen = is_chosen
        self._fallbacks[model] = list(replaced), self.default
        self.models = [*(each for each in self.models if each not in replaced), model]
        if self.default in replaced:
            self.default = None
        if needs.task == "generate" and (is_chosen or self.default is None):
            self.default, self.failure = model, None
        return model

    def start(self, model: Supervisor) -> None:
        model.failure, model.is_returning = None, False
        model.worker = Worker(model.options, partial(self._changed, model), self._observe)
        model.refresh()

    def stop(self, model: Supervisor, reason: str | None = None) -> None:
        """Its open requests fail, and it is left idle."""
        if worker := model.worker:
            model.worker, model.keep_seconds = None, self._idle_seconds
            model.refresh()
            self.stopping.add(task := asyncio.create_task(worker.stop(reason)))
            task.add_done_callback(partial(self._stopped, worker))

    def remove(self, models: Collection[Supervisor], reason: str | None = None) -> None:
        """If the default is among them, the chat model that was used last takes its place."""
        for model in models:
            self.stop(model, reason)
            self._fallbacks.pop(model, None)
        self.models = [model for model in self.models if model not in models]
        if self.default not in self.models:
            chats = [model for model in self.models if model.needs.task == "generate"]
            self.default = max(chats, key=lambda model: model.last_used, default=None)

    def give_up(self, model: Supervisor) -> list[Supervisor]:
        """Ends a model's first load, and gives the models whose places it had taken, which are back."""
        if model not in self._fallbacks:
            return []
        replaced, previous = self._fallbacks[model]
        self.models += replaced
        if previous in self.models and self.default in (model, None):
            self.default = previous
        self.remove([model])
        return list(dict.fromkeys([*replaced, *filter(None, [self.default])]))

    def rename(self, options: LoadOptions, name: str) -> None:
        """Has the model that loaded with `options` come back by another name, after idling or a crash."""
        for model in self.models:
            if model.options is options:
                model.options = replace(options, model=name)

    def _changed(self, model: Supervisor, worker: Worker) -> None:
        if model.worker is not worker:
            return
        if worker.failure is not None:
            self._failed(model, worker, worker.failure)
        elif worker.info and model.info is not worker.info:
            model.info, model.needs = worker.info, replace(model.needs, task=worker.info.task)
            _, previous = self._fallbacks.pop(model, ([], None))
            if model is self.default and worker.info.task != "generate":  # as a download may turn out
                self.default = previous if previous in self.models else None
        model.refresh()
        self._on_change()

    def _failed(self, model: Supervisor, worker: Worker, failure: str) -> None:
        self.stop(model)
        if worker.info is not None:
            self._observe(Activity(crashes=1))
            logger.error("%s. Loading it again", failure)
            self._bring_back(model)
        elif model.info is not None:
            model.failure = failure  # trying again waits for a request, so that it cannot loop
            logger.error("%s", failure)
        else:
            for previous in self.give_up(model):
                if not previous.worker:
                    logger.error("%s. Loading %s again", failure, previous.options.model)
                    self._bring_back(previous)
            if model.needs.task == "generate" and self.default is None:
                self.failure = failure

    def _stopped(self, worker: Worker, task: asyncio.Task[None]) -> None:
        self.stopping.discard(task)
        for other in (model.worker for model in self.models if model.worker):
            if other.gpu:  # until it next reports
                other.gpu = replace(other.gpu, free_bytes=other.gpu.free_bytes + worker.gpu_bytes)
        self._on_change()

    def _rest(self, model: Supervisor) -> None:
        why = "--idle-timeout" if model.keep_seconds == self._idle_seconds else "its keep_alive"
        logger.info("Unloaded %s after %s; a request loads it again", model.options.model, why)
        self.stop(model)

    def _observe(self, activity: Activity) -> None:
        for observer in self.observers:
            observer(activity)
