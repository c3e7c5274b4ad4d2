"""Builds a chat's messages from the blocks and items in which agents send their history."""

import base64
from dataclasses import dataclass, field

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Message, ToolCall

SEAL = "halfbyte."


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    tool_name: str | None = None
    attachment: str | None = None  # the kind of its first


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
        self._turns[-1].texts.append(text)

    def think(self, text: str) -> None:
        self._turns[-1].thoughts.append(text)

    def call(self, call: ToolCall) -> None:
        self._turns[-1].calls.append(call)

    def attach(self, kind: str) -> None:
        """A picture, a sound or a file, of which the model is told only that it was there."""
        self._turns[-1].attachment = self._turns[-1].attachment or kind
        self.say(f"[{kind} left out: this model reads only text]")
        self.leave_out(f"{kind} content")

    def leave_out(self, what: str) -> None:
        self._left_out[what] = None

    @property
    def left_out(self) -> list[str]:
        return list(self._left_out)

    def messages(self) -> tuple[Message, ...]:
        if not self._turns:
            raise RequestError(f"{self._param} holds no message; send at least one", self._param)
        return tuple(
            Message(
                turn.role,
                "\n".join(filter(None, turn.texts)),
                tuple(turn.calls),
                turn.call_id,
                turn.tool_name,
                "\n".join(filter(None, turn.thoughts)),
            )
            for turn in self._turns
        )

    def refuse_new_attachment(self) -> None:
        """A user who has just attached something can be told. A refusal of any other would repeat for ever.

        Some agents pass on a tool's picture as a user's message, straight after the tool's result.
        """
        spoken = [turn for turn in self._turns if turn.role != "system"][-2:]
        if spoken and spoken[-1].role == "user" and spoken[-1].attachment and spoken[0].role != "tool":
            # On "Could not process image", Claude Code drops the picture. Otherwise it sends it for ever.
            raise RequestError(
                f"Could not process {spoken[-1].attachment} content: this model reads only text. "
                "Send the last message without it",
                self._param,
            )


def seal(thought: str) -> str:
    """A thought as the opaque string that a client sends back. It is encoded, and no secret."""
    return SEAL + base64.b64encode(thought.encode()).decode()


def unseal(sealed: str) -> str:
    """Another server's string gives nothing."""
    try:
        return base64.b64decode(sealed.removeprefix(SEAL)).decode() if sealed.startswith(SEAL) else ""
    except ValueError:
        return ""
