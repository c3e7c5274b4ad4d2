"""Limits how fast a client can guess keys and passwords."""

import contextlib
import ipaddress
import time
from collections import OrderedDict
from collections.abc import Callable

from starlette.requests import HTTPConnection

from halfbyte.modules.api.errors import HttpError

MOST_GUESSES = 10
WINDOW_SECONDS = 60
MOST_CLIENTS = 10_000  # past it, the one that failed longest ago is forgotten


class Throttled(HttpError):
    """The credential was not looked at."""

    def __init__(self) -> None:
        super().__init__(429, "Too many wrong keys or passwords; try again in a minute", "too_many_guesses")


class Throttle:
    """The recent wrong guesses of each address.

    The same guess counts once, so that a program with an old key locks nobody out. Keys and passwords
    count apart.
    """

    def __init__(self) -> None:
        self._failures: OrderedDict[tuple[str, str], dict[int, float]] = OrderedDict()  # when, by the guess

    def check(
        self, connection: HTTPConnection, kind: str, guess: object, verify: Callable[[], set[str]]
    ) -> set[str]:
        """What `verify` gives, unless the client has to wait: then even a right guess is refused."""
        client, now = (kind, _network(connection)), time.monotonic()
        earlier = self._failures.get(client, {})
        recent = {each: when for each, when in earlier.items() if when > now - WINDOW_SECONDS}
        if len(recent) >= MOST_GUESSES:
            raise Throttled
        if not (subjects := verify()):
            self._failures[client] = {hash(guess): now} | recent
            self._failures.move_to_end(client)
            if len(self._failures) > MOST_CLIENTS:
                self._failures.popitem(last=False)
        return subjects


def _network(connection: HTTPConnection) -> str:
    """A machine has a whole /64 of IPv6 addresses to choose from."""
    host = connection.client.host if connection.client else ""
    with contextlib.suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return host
