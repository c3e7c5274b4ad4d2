"""Builds a chat's messages from the blocks and items in which agents send their history."""

import base64
from dataclasses import dataclass, field
from itertools import islice

from halfbyte.loaders.pictures import PictureError
from halfbyte.modules.api.pictures import joined, picture_file, with_optional_pictures
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Message, ToolCall

SEAL = "halfbyte."


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[str | bytes] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    tool_name: str | None = None
    refusal: str | None = None  # why its first attachment cannot be used


class History:
    """A conversation in the making. What the assistant thinks, says and calls in a row is one message."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._turns: list[_Turn] = []
        self._left_out: dict[str, None] = {}

    def begin(self, role: str, call_id: str | None = None, tool_name: str | None = None) -> None:
        """Starts the message that the methods below add to."""
        if not (role == "assistant" and self._turns and self._turns[-1].role == role):
            self._turns.append(_Turn(role, call_id=call_id, tool_name=tool_name))

    def say(self, text: str) -> None:
        self._turns[-1].parts.append(text)

    def think(self, text: str) -> None:
        self._turns[-1].thoughts.append(text)

    def call(self, call: ToolCall) -> None:
        self._turns[-1].calls.append(call)

    def show(self, picture: str) -> None:
        """A picture in base64, bare or in a data: URL."""
        try:
            self._turns[-1].parts.append(picture_file(picture))
        except PictureError as error:
            self.attach("image", str(error))

    def attach(self, kind: str, why: str = "the model cannot read it") -> None:
        """Something of which the model is told only that it was there."""
        self._turns[-1].refusal = self._turns[-1].refusal or f"Could not process {kind} content: {why}"
        self.say(f"[{kind} left out: {why}]")
        self.leave_out(f"{kind} content")

    def leave_out(self, what: str) -> None:
        self._left_out[what] = None

    @property
    def left_out(self) -> list[str]:
        return list(self._left_out)

    def messages(self) -> tuple[Message, ...]:
        if not self._turns:
            raise RequestError(f"{self._param} holds no message; send at least one", self._param)
        return tuple(map(self._message, self._turns))

    def refuse_new_attachment(self) -> None:
        """On "Could not process image", Claude Code drops the picture. Otherwise it sends it for ever."""
        if (turn := self._new_turn()) and turn.refusal:
            raise RequestError(f"{turn.refusal}. Send the last message without it", self._param)

    def _message(self, turn: _Turn) -> Message:
        text, pictures = joined(filter(None, turn.parts))
        thought = "\n".join(filter(None, turn.thoughts))
        message = Message(turn.role, text, tuple(turn.calls), turn.call_id, turn.tool_name, thought, pictures)
        return with_optional_pictures(message) if pictures and turn is not self._new_turn() else message

    def _new_turn(self) -> _Turn | None:
        """A user who has just attached something can be told. A refusal of any other would repeat for ever.

        Some agents pass on a tool's picture as a user's message, straight after the tool's result.
        """
        last, before = [
            *islice((each for each in reversed(self._turns) if each.role != "system"), 2),
            None,
            None,
        ][:2]
        return last if last and last.role == "user" and not (before and before.role == "tool") else None


def seal(thought: str) -> str:
    """A thought as the opaque string that a client sends back. It is encoded, and no secret."""
    return SEAL + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Another server's string gives nothing."""
    try:
        return base64.b64decode(sealed.removeprefix(SEAL)).decode() if sealed.startswith(SEAL) else ""
    except ValueError:
        return ""
