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
        self.stopped = False
        self._held = ""

    def add(self, text: str) -> str:
        if not self.stops:
            return text
        if self.stopped:
            return ""
        text = self._held + text
        if starts := [start for stop in self.stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self.stops, text)
        return index < len(self.stops) and self.stops[index].startswith(text)


def start_of_unfinished(stop: str, text: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; len(text) if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
