"""The messages between the front process and its worker: pickles, each after its length, on two pipes."""

import pickle
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.events import Activity, Event
from halfbyte.modules.engine.request import Request
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Load:
    """The first command, and the only one of its kind: a worker lives as long as its model."""

    options: LoadOptions
    log_level: int


@dataclass(frozen=True, slots=True)
class Submit:
    id: int
    request: Request


@dataclass(frozen=True, slots=True)
class Cancel:
    """Stops a request, which still ends in Finished."""

    id: int


@dataclass(frozen=True, slots=True)
class Call:
    """Calls one of the engine's methods. The result comes back as an Answer."""

    id: int
    method: Literal["tokenize", "detokenize", "render"]
    arguments: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any


Item = Event | Answer | HalfbyteError


@dataclass(frozen=True, slots=True)
class Loaded:
    info: "ModelInfo"


@dataclass(frozen=True, slots=True)
class NotLoaded:
    reason: str


@dataclass(frozen=True, slots=True)
class Events:
    """The engine's events, by request id. An error ends its request."""

    items: list[tuple[int, Item]]
    activity: Activity


@dataclass(frozen=True, slots=True)
class Log:
    record: dict[str, Any]  # for logging.makeLogRecord


Command = Load | Submit | Cancel | Call
Report = Loaded | NotLoaded | Events | Log


def frame(message: Command | Report) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body
