"""The responses that later requests can refer to. They are in memory, so a restart forgets them."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from halfbyte.modules.api.errors import HttpError, Json
from halfbyte.modules.api.openai.responses.bodies import InputItem, ResponseBody
from halfbyte.modules.engine.errors import RequestError

MAX_RESPONSES = 4096
MAX_BYTES = 256 * 2**20
MAX_HISTORY_BYTES = 16 * 2**20  # of one request, with all that it refers to
REFERENCE_BYTES, ITEM_BYTES = 8, 200  # what Python takes for each use of an item, and for one beside its text
FORGOTTEN = "It was made with store: false, deleted, or dropped for newer ones, or the server has restarted"


@dataclass(frozen=True, slots=True)
class _Stored:
    body: str
    items: tuple[str, ...]  # all of its input, then its output
    output: dict[str, str]  # by id


class ResponseStore:
    """Keeps those that were used last, for any thread. Items are JSON, and equal ones are held once.

    Each response has its whole history, so it outlives those before it, and yet a conversation's turns take
    little more than its last.
    """

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._responses: OrderedDict[str, _Stored] = OrderedDict()
        self._makers: dict[str, str] = {}  # each output item's response
        self._items: dict[str, str] = {}  # the one copy of each
        self._uses: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.size = 0  # in bytes

    def history(self, body: ResponseBody) -> list[str]:
        """The items of a request's previous response, then its own, with references filled in."""
        items = list(self._previous(body.previous_response_id)) if body.previous_response_id else []
        items += [
            self._item(each.id) if each.type == "item_reference" else _encode(each) for each in body.items()
        ]
        if sum(map(len, items)) > MAX_HISTORY_BYTES:
            message = (
                f"With what it refers to, input is over {MAX_HISTORY_BYTES} bytes; send a shorter history"
            )
            raise RequestError(message, "input", "context_length_exceeded")
        return items

    def add(self, response: Json, history: Sequence[str]) -> None:
        output = {item["id"]: _encode(InputItem.model_validate(item)) for item in response["output"]}
        body = json.dumps(response)
        with self._lock:
            items = tuple(map(self._hold, [*history, *output.values()]))
            output = {name: self._items[item] for name, item in output.items()}
            self._responses[response["id"]] = _Stored(body, items, output)
            self._makers |= dict.fromkeys(output, response["id"])
            self.size += len(body)
            while len(self._responses) > self._max_responses or self.size > self._max_bytes:
                self._drop(next(iter(self._responses)))

    def get(self, name: str) -> str:
        with self._lock:
            return self._require(name).body

    def delete(self, name: str) -> None:
        with self._lock:
            self._require(name)
            self._drop(name)

    def _require(self, name: str) -> _Stored:
        if stored := self._use(name):
            return stored
        raise HttpError(404, f"There is no response {name!r:.80}. {FORGOTTEN}", "response_not_found")

    def _previous(self, name: str) -> tuple[str, ...]:
        with self._lock:
            if stored := self._use(name):
                return stored.items
        message = (
            f"Previous response with id {name!r:.80} not found. {FORGOTTEN}; send the whole history in input"
        )
        raise RequestError(message, "previous_response_id", "previous_response_not_found")

    def _item(self, name: str) -> str:
        with self._lock:
            if stored := self._use(self._makers.get(name, "")):
                return stored.output[name]
        message = f"Item with id {name!r:.80} not found. {FORGOTTEN}; send the item itself"
        raise RequestError(message, "input", "item_not_found")

    def _use(self, name: str) -> _Stored | None:
        if name in self._responses:
            self._responses.move_to_end(name)
        return self._responses.get(name)

    def _hold(self, item: str) -> str:
        self._uses[item] += 1
        self.size += REFERENCE_BYTES + (0 if item in self._items else ITEM_BYTES + len(item))
        return self._items.setdefault(item, item)

    def _drop(self, name: str) -> None:
        stored = self._responses.pop(name)
        self.size -= len(stored.body) + REFERENCE_BYTES * len(stored.items)
        for item_id in stored.output:
            del self._makers[item_id]
        for item in stored.items:
            self._uses[item] -= 1
            if not self._uses[item]:
                del self._uses[item], self._items[item]
                self.size -= ITEM_BYTES + len(item)


def decode(item: str) -> InputItem:
    return InputItem.model_validate(json.loads(item))


def _encode(item: InputItem) -> str:
    return json.dumps(item.model_dump(exclude_unset=True, exclude={"id"}) | {"type": item.type})
