"""The rendezvous: how the processes of one load find each other.

Under torchrun one store serves every load, and holds the leavings of processes that have gone. So each
follower puts up a ticket that is good once, and rank 0 calls them only when all have a fresh one.
"""

import socket
import time
import uuid
from collections.abc import Callable

from torch import distributed

from halfbyte.modules.model.parallel.peers import CONNECT_TIMEOUT, Peers, RankLost, brief
from halfbyte.modules.model.rank_info import RankInfo

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.1


def host_store() -> distributed.TCPStore:
    """A store for this machine alone. Given only a port, torch would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def call_followers(rank_info: RankInfo, check: Callable[[], None]) -> Peers:
    """Waits for every follower, and connects to them. `check` raises if the wait has become pointless."""
    store = _connect(rank_info)
    names = [ticket_key(rank) for rank in range(1, rank_info.ranks)]
    while True:
        calls = [f"call/{ticket.decode()}" for ticket in store.multi_get(names)] if store.check(names) else []
        if calls and not any(store.check([call]) for call in calls):
            break
        check()
        time.sleep(POLL_SECONDS)
    name = uuid.uuid4().hex
    store.multi_set(calls, [name] * len(calls))  # type: ignore[attr-defined]
    return Peers(distributed.PrefixStore(name, store), rank_info)


def await_call(rank_info: RankInfo) -> Peers:
    store, ticket = _connect(rank_info), uuid.uuid4().hex
    try:
        store.set(ticket_key(rank_info.rank), ticket)
        while not store.check([f"call/{ticket}"]):  # a blocking wait would have a time limit
            time.sleep(POLL_SECONDS)
    except distributed.DistError as error:
        raise RankLost(f"Rank 0 has gone ({brief(error)})") from error
    return Peers(distributed.PrefixStore(store.get(f"call/{ticket}").decode(), store), rank_info)


def ticket_key(rank: int) -> str:
    return f"ticket/{rank}"


def _connect(rank_info: RankInfo) -> distributed.Store:
    try:
        store = distributed.TCPStore(rank_info.store_host, rank_info.store_port, timeout=CONNECT_TIMEOUT)
    except RuntimeError as error:
        raise RankLost(
            f"Nothing answers at {rank_info.store_host}:{rank_info.store_port} ({brief(error)})"
        ) from error
    return distributed.PrefixStore(rank_info.store_prefix, store)
