"""The messages between the front process and its worker: pickles, each after its length, on two pipes."""

import pickle
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.events import Activity, Delta, Event
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

LENGTH = struct.Struct("<Q")
Method = Literal[
    "prepare",
    "tokenize",
    "detokenize",
    "tokenize_many",
    "pieces",
    "render",
    "embed",
    "rerank",
    "choose_adapter",
]


@dataclass(frozen=True, slots=True)
class Load:
    """The first command, and the only one of its kind: a worker lives as long as its model."""

    options: LoadOptions
    log_level: int


@dataclass(frozen=True, slots=True)
class Job:
    """Work for one of the engine's methods, in a thread. It stays pickled until that thread takes it.

    `prepare` starts a generation under each id. The others have one id, and give an Answer:
    `embed` and `rerank` after the steps that they need, which a Cancel cuts short.
    """

    ids: range
    method: Method
    arguments: bytes
    has_grammar: bool = False


@dataclass(frozen=True, slots=True)
class Cancel:
    """Stops a request, which still ends in Finished unless nobody waits for that."""

    id: int
    abandoned: bool = False


@dataclass(frozen=True, slots=True)
class Stop:
    """Asks the worker to exit once its prompt cache is written. Closing its input does not wait for that."""


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any


@dataclass(frozen=True, slots=True)
class PackedDelta:
    """A Delta with scores, pickled. While unread, its many objects would slow garbage collections."""

    data: bytes


Item = Event | PackedDelta | Answer | HalfbyteError


def pack(item: Item) -> Item:
    return PackedDelta(pickle.dumps(item)) if isinstance(item, Delta) and item.tokens else item


def unpack(item: Item) -> Item:
    return pickle.loads(item.data) if isinstance(item, PackedDelta) else item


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
class GpuMemory:
    """Summed over the GPUs that the worker uses."""

    held_bytes: int
    free_bytes: int


@dataclass(frozen=True, slots=True)
class Log:
    record: dict[str, Any]  # for logging.makeLogRecord


Command = Load | Job | Cancel | Stop
Report = Loaded | NotLoaded | Events | GpuMemory | Log


def frame(message: Command | Report) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body
