"""Turns tokens into text that is safe to send at once."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable


class Detokenizer:
    """Bytes to text. It holds back an unfinished character, and bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, prompt_tail: bytes = b"") -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(prompt_tail)  # a prompt of token ids may end inside a character

    def add(self, piece: bytes) -> str:
        return self._utf8.decode(piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may turn out to start one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.stops = sorted(stop for stop in stops if stop)
        self.found: str | None = None
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, text: str) -> str:
        if not self.stops:
            return text
        if self.stopped:
            return ""
        text = self._held + text
        if starts := [(start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]:
            (start, self.found), self._held = min(starts), ""
            return text[:start]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self.stops, text)
        return index < len(self.stops) and self.stops[index].startswith(text)
