"""The heartbeat, by which ranks notice that one has gone.

NCCL would wait for it, and so would TCP for a machine that lost power.
"""

import threading
from collections.abc import Callable

import torch

from halfbyte.modules.model.parallel.peers import BEATS, Peers, RankLost

BEAT_SECONDS = 0.5
SILENT_BEATS = 20
ALIVE, FINISHED, FAILED = range(3)  # what a beat says


class Heartbeat:
    """Beats between rank 0 and each other rank. `on_loss` is called at most once, from another thread."""

    def __init__(self, peers: Peers, on_loss: Callable[[RankLost], None]) -> None:
        self.loss: RankLost | None = None
        self.parted = False  # the loss is a rank that has finished its work
        self.ended = threading.Event()  # `on_loss` has returned, or this Heartbeat is closed
        self._peers = peers
        self._last_beat = FINISHED
        self._on_loss = on_loss
        self._reporting = threading.Lock()
        self._missed = dict.fromkeys([0] if peers.rank else peers.others, 0)
        self._threads = [threading.Thread(target=self._trade, args=(r,), daemon=True) for r in self._missed]
        for thread in [*self._threads, threading.Thread(target=self._count, daemon=True)]:
            thread.start()

    def close(self, failed: bool = False) -> None:
        """Tells the others, and waits: a thread that is inside gloo as Python exits aborts the process."""
        self._last_beat = FAILED if failed else FINISHED
        self.ended.set()
        for thread in self._threads:
            thread.join(4 * BEAT_SECONDS)

    def _trade(self, rank: int) -> None:
        name, ours, theirs = f"Rank {rank} of {self._peers.size}", ALIVE, torch.tensor([ALIVE])
        try:
            while ours == ALIVE and theirs == ALIVE:
                ours = self._last_beat if self.ended.wait(BEAT_SECONDS) else ALIVE
                self._peers.exchange({rank: torch.tensor([ours])}, {rank: theirs}, BEATS)
                self._missed[rank] = 0
        except RankLost:
            self._report(f"{name} has died")
        else:
            parted = bool(theirs == FINISHED)
            self._report(f"{name} has {'stopped' if parted else 'failed (its log has the cause)'}", parted)

    def _count(self) -> None:
        """Counts missed beats, and not seconds, so that a process that was itself suspended blames nobody."""
        while not self.ended.wait(BEAT_SECONDS):
            for rank in self._missed:
                self._missed[rank] += 1
                if self._missed[rank] > SILENT_BEATS:
                    silence = f"has not answered for {SILENT_BEATS * BEAT_SECONDS:g} seconds"
                    self._report(f"Rank {rank} of {self._peers.size} {silence}")

    def _report(self, reason: str, parted: bool = False) -> None:
        with self._reporting:
            if not self.ended.is_set():
                self.loss, self.parted = RankLost(reason), parted
                self._on_loss(self.loss)
                self.ended.set()
