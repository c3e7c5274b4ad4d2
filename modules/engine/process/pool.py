"""The pool of loaded models, and the queue in which requests and loads wait for one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Literal

from halfbyte.modules.engine.errors import EngineUnavailable, LoadFailed, LoadInterrupted
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.process.needs import Needs, needs_of
from halfbyte.modules.engine.process.residency import Residency, Room
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

DRAIN_SECONDS = 30.0  # how long running requests may delay a load that replaces their model, or the end

# Options load their model if need be. A name means one of the pool's, and None the default chat model.
Wanted = LoadOptions | str | None
RoomFinder = Callable[[LoadOptions, Needs, Supervisor | None], Room]


@dataclass(slots=True, eq=False)
class Ticket:
    """A place in the queue. A `load` starts its model anew, and a `return` only if nothing has to leave."""

    kind: Literal["request", "load", "return"]
    wanted: Wanted
    needs: Needs | None = None  # of options, once their files have been looked at
    is_overdue: bool = False
    outcome: tuple[Supervisor, Worker] | EngineUnavailable | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Pool:
    """Gives out models, first come, first served. Use it from one event loop.

    A ticket that waits for busy models claims them: they take no later request, so they become idle. Later
    tickets for other models pass it. One model loads at a time, and only once those that left have gone,
    so that each sees the memory that is really free.
    """

    def __init__(self, idle_seconds: float | None = None, max_models: int | None = None) -> None:
        self.residency = Residency(idle_seconds, max_models, self._dispatch, self._bring_back)
        self.open_requests = 0
        self.closing = False
        self.fault: str | None = None  # why it is closing, if nobody asked for that
        self._queue: list[Ticket] = []

    @property
    def status(self) -> str:
        """The default model's state as a sentence for the user, with the cause of a failure."""
        model = self.residency.default
        if self.fault:
            return self.fault
        if model is None:
            kind = "chat model" if self.residency.models else "model"
            return self.residency.failure or f"No {kind} is loaded; load one, or start with --model"
        if model.state == "loading":
            return f"{model.options.model} is still loading"
        idle = "idle, and loads again when it is asked"
        return model.failure or f"{model.name} is {'ready' if model.worker else idle}"

    @contextlib.asynccontextmanager
    async def hold(self, wanted: Wanted) -> AsyncIterator[Worker]:
        """A worker whose model has loaded. It stays for the block, and then until its requests have ended."""
        while True:
            async with self._turn(Ticket("request", wanted)) as (model, worker):
                await worker.settled.wait()
                if worker.info is not None and worker.failure is None:
                    yield worker
                    return
                # A request for any model need not fail with one that never loaded, if there is another.
                is_gone = worker.stopped or model is not self.residency.default
                if wanted is not None or not is_gone:
                    raise EngineUnavailable(worker.failure)

    async def load(self, options: LoadOptions) -> "ModelInfo":
        """Loads a model anew, and makes a chat model the default.

        The requests of the model that it replaces get DRAIN_SECONDS to finish. If it raises LoadFailed or
        is cancelled, that model comes back.
        """
        ticket = Ticket("load", options)
        patience = asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._lose_patience, ticket)
        try:
            async with self._turn(ticket) as (_, worker):
                await worker.settled.wait()
        except asyncio.CancelledError:
            if isinstance(ticket.outcome, tuple):
                for previous in self.residency.give_up(ticket.outcome[0]):
                    self._bring_back(previous)
                await self._until_stopped()
            raise
        finally:
            patience.cancel()
        if worker.info is None:
            raise (LoadInterrupted if worker.stopped else LoadFailed)(worker.failure)
        return worker.info

    def make_default(self, name: str) -> None:
        model = self.residency.named(name)
        if model is None or model.needs.task != "generate":
            raise EngineUnavailable(f"{name} is no loaded chat model")
        self.residency.default = model
        self._dispatch()

    async def unload(self, name: str | None = None) -> None:
        """Unloads one model or all, and returns once they have gone. Open requests get EngineUnavailable."""
        models = [model for model in self.residency.models if name is None or model.serves(name)]
        self.residency.remove(models, self.fault)
        self.residency.failure = None
        self._dispatch()
        await self._until_stopped()

    async def drain(self) -> None:
        """Refuses new requests from now on, and gives the open ones DRAIN_SECONDS to finish."""
        self.closing = True
        self._dispatch()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                for model in [model for model in self.residency.models if model.state == "ready"]:
                    await model.idle.wait()

    async def close(self, fault: str | None = None) -> None:
        """Call it before the event loop ends. Open and later requests are told of a `fault`."""
        self.closing, self.fault = True, self.fault or fault
        await self.unload()

    @contextlib.asynccontextmanager
    async def _turn(self, ticket: Ticket) -> AsyncIterator[tuple[Supervisor, Worker]]:
        self._queue.append(ticket)
        try:
            if isinstance(options := ticket.wanted, LoadOptions):
                known = self.residency.named(options.model) if ticket.kind == "request" else None
                ticket.needs = known.needs if known else await asyncio.to_thread(needs_of, options)
            self._dispatch()
            await ticket.answered.wait()
            assert ticket.outcome is not None
            if isinstance(ticket.outcome, EngineUnavailable):
                raise ticket.outcome
            yield ticket.outcome
        finally:
            if ticket.outcome is None:
                self._queue.remove(ticket)
            elif isinstance(ticket.outcome, tuple):
                ticket.outcome[0].holds -= 1
                ticket.outcome[0].refresh()
            self._dispatch()

    def _dispatch(self) -> None:
        """Answers every ticket that can be answered now. Call it after any change."""
        claimed: set[Supervisor] = set()
        room_for = cache(self.residency.room_for)  # it asks the system about memory
        awaits_default = False
        for ticket in list(self._queue):
            if isinstance(ticket.wanted, LoadOptions) and ticket.needs is None:
                break  # what it will claim is not known yet
            try:
                model = self._serve(ticket, claimed, room_for, awaits_default)
            except EngineUnavailable as refusal:
                self._answer(ticket, refusal)
                continue
            if model and model.worker:
                self._answer(ticket, (model, model.worker))
                room_for.cache_clear()
            elif ticket.needs and ticket.needs.task == "generate":
                awaits_default = True

    def _serve(
        self, ticket: Ticket, claimed: set[Supervisor], room_for: RoomFinder, awaits_default: bool
    ) -> Supervisor | None:
        """The ticket's model, or None if it has to wait."""
        residency, wanted = self.residency, ticket.wanted
        if self.closing:
            raise EngineUnavailable(self.fault or "The server is shutting down")
        name = wanted.model if isinstance(wanted, LoadOptions) else wanted
        model = residency.default if name is None else residency.named(name)
        if model in claimed:
            return None
        if model and ticket.kind == "load":
            is_spare = model.needs.task == "generate" and model is not residency.default
            if is_spare and model.state == "ready" and model.options == wanted:
                residency.default = model
            else:
                model = None
        if model and model.worker:
            return model
        if model:
            options, needs = model.options, model.needs
        elif isinstance(wanted, LoadOptions) and ticket.needs:
            options, needs = wanted, ticket.needs
        elif wanted is None and awaits_default:
            return None
        else:
            raise EngineUnavailable(f"{name} was unloaded" if name else self.status)

        room = room_for(options, needs, model)
        if ticket.kind == "return" and room.leaving:
            raise EngineUnavailable(f"{name} loads again when it is asked")
        if self._may_clear(room, ticket, claimed):
            residency.clear(room, options.model, needs.task)
            if not residency.stopping:
                model = model or residency.add(options, needs, room.replaced, ticket.kind == "load")
                residency.start(model)
                return model
        claimed.update(room.leaving, filter(None, [model]))
        return None

    def _may_clear(self, room: Room, ticket: Ticket, claimed: set[Supervisor]) -> bool:
        """Only a load ends a model's work, and only that of the model which it replaces."""
        residency = self.residency
        if residency.stopping or not claimed.isdisjoint(room.leaving):
            return False
        ended = room.replaced if ticket.kind == "load" else []
        if any(each.worker and not each.worker.info and each not in ended for each in residency.models):
            return False
        return all(
            each in ended and (ticket.is_overdue or each.state == "loading")
            for each in room.leaving
            if each.is_busy
        )

    def _answer(self, ticket: Ticket, outcome: tuple[Supervisor, Worker] | EngineUnavailable) -> None:
        self._queue.remove(ticket)
        ticket.outcome = outcome
        ticket.answered.set()
        if ticket.kind != "return":
            if isinstance(outcome, tuple):
                outcome[0].hold()
        elif model := self.residency.named(str(ticket.wanted)):
            model.is_returning = False

    def _bring_back(self, model: Supervisor) -> None:
        if not model.worker:
            model.is_returning = True
            self._queue.append(Ticket("return", model.name))

    def _lose_patience(self, ticket: Ticket) -> None:
        ticket.is_overdue = True
        self._dispatch()

    async def _until_stopped(self) -> None:
        if self.residency.stopping:
            await asyncio.wait(set(self.residency.stopping))
