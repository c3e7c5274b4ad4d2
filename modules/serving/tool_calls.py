"""The tools that a chat offers, and the parser that finds calls to them in a reply as it streams."""

import json
import re
import uuid
from collections.abc import Collection

from halfbyte.modules.engine.detokenizer import start_of_unfinished
from halfbyte.modules.engine.prompt.tools import CALL_CLOSES, CALL_OPENS
from halfbyte.modules.engine.request import ToolCall

OPENING = re.compile(rf"[\s;]*(?:{CALL_OPENS}\s*)?")
CLOSING = re.compile(rf"\s*(?:{CALL_CLOSES})?")
FORCED = re.compile(r'\{"name": "([^"]+)", "arguments": (.*)', re.DOTALL)


class ToolCallParser:
    """A parser of one reply's calls, in Hermes' and Qwen's tags or Llama 3's bare JSON.

    It passes text on until a call may have begun. What turns out to be no call stays text.
    """

    def __init__(self, names: Collection[str] = (), forced: bool = False, parallel: bool = True) -> None:
        self._names = names
        self._forced = forced
        self._parallel = parallel
        self._held = ""
        self._holding = False
        self._at_start = True
        self.cut_short = False  # a forced call ended before its arguments did

    def add(self, text: str) -> str:
        if not self._names:
            return text
        text = self._held = self._held + text
        self._holding |= self._at_start and text.lstrip().startswith("{")
        if self._holding:
            return ""
        self._holding = CALL_OPENS in text
        end = text.index(CALL_OPENS) if self._holding else start_of_unfinished(CALL_OPENS, text)
        safe = text[:end].rstrip()  # space before a call belongs to the call
        self._held = text[len(safe) :]
        self._at_start &= not safe
        return safe

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls."""
        text = self._held
        if self._forced and (found := FORCED.fullmatch(text)):
            self.cut_short = self._parse(text, 0) is None
            return "", [_call(found[1], found[2] if self.cut_short else found[2].removesuffix("}"))]
        rest, calls, position = "", [], 0
        while self._holding and position < len(text):
            if parsed := self._parse(text, position):
                call, position = parsed
                calls.append(call)
            else:
                following = text.find(CALL_OPENS, position + 1)
                end = len(text) if following < 0 else following
                rest, position = rest + text[position:end], end
        return (rest.rstrip(), calls if self._parallel else calls[:1]) if calls else (text, [])

    def _parse(self, text: str, position: int) -> tuple[ToolCall, int] | None:
        opening = OPENING.match(text, position)
        assert opening is not None
        try:
            call, end = json.JSONDecoder().raw_decode(text, opening.end())
        except (ValueError, RecursionError):
            return None
        if (
            not isinstance(call, dict)
            or not isinstance(name := call.get("name"), str)
            or name not in self._names
        ):
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        closing = CLOSING.match(text, end)
        assert closing is not None
        return _call(name, spelled), closing.end()


def _call(name: str, arguments: str) -> ToolCall:
    return ToolCall(uuid.uuid4().hex[:9], name, arguments)  # Mistral's templates demand nine characters
