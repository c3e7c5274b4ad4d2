"""A reply's text on its way out: split into its parts, and ended where the request says."""

import time

from halfbyte.modules.engine.detokenizer import StopFilter
from halfbyte.modules.engine.reply.parser import Parser, Parts
from halfbyte.modules.engine.request import Chat, Request


class ReplyStream:
    def __init__(self, request: Request, parser: Parser | None, more_stops: tuple[str, ...]) -> None:
        self._parser = parser
        self._own_stops = request.stop
        self._stops = StopFilter(request.stop + more_stops)
        self._lines = LineLimits(request.min_indent, request.max_reply_ms)
        self._is_forced = isinstance(request.prompt, Chat) and request.prompt.tool_choice.required
        self._searched = 0  # characters of a required call
        self._stop: str | None = None

    @property
    def stopped(self) -> bool:
        return self._stop is not None or self._stops.stopped or self._lines.stopped

    @property
    def is_cut(self) -> bool:
        """Whether a limit on its lines has ended it."""
        return self._lines.stopped and not self._stops.stopped

    @property
    def stop_string(self) -> str | None:
        stop = self._stop or self._stops.found
        return stop if stop in self._own_stops else None

    def stops_at(self, spelling: str) -> bool:
        """Takes a token that adds no text. It ends the reply if a stop string spells it."""
        if spelling in self._stops.stops:
            self._stop = spelling
        return self._stop is not None

    def add(self, text: str) -> Parts:
        """Stop strings end an answer or a required call's arguments. They do not count within a thought."""
        parts = self._parser.add(text) if self._parser else Parts(text=text)
        if self._is_forced and self._own_stops:
            self._stop_in_arguments()
        return Parts(parts.reasoning, self._stops.add(self._lines.add(parts.text)))

    def finish(self, ended: bool) -> Parts:
        """What was held back. `ended` tells that the model itself ended the reply."""
        if self._stops.stopped or self._lines.stopped:
            return Parts(text=self._stops.flush())
        parts = self._parser.finish(ended) if self._parser else Parts()
        text = self._stops.add(self._lines.add(parts.text) + self._lines.flush())
        return Parts(parts.reasoning, text + self._stops.flush())

    def _stop_in_arguments(self) -> None:
        parser = self._parser
        if not (parser and parser.reader and (head := parser.reader.head(parser.call_text))):
            return
        start = max(head.end(), self._searched - max(map(len, self._own_stops)))
        self._searched = len(parser.call_text)
        found = [
            (place, stop)
            for stop in self._own_stops
            if stop and (place := parser.call_text.find(stop, start)) >= 0
        ]
        if found:
            end, self._stop = min(found)
            parser.call_text = parser.call_text[:end]


class LineLimits:
    """An editor's two: a reply ends before a line that is indented less, and with a line once time is up."""

    def __init__(self, min_indent: int, max_ms: float | None) -> None:
        self.stopped = False
        self._min_indent, self._max_ms = min_indent, max_ms
        self._began: float | None = None
        self._indent: str | None = None  # of a new line that has nothing else yet

    def add(self, text: str) -> str:
        if not self._min_indent and self._max_ms is None:
            return text
        self._began = self._began or time.perf_counter()
        is_late = self._max_ms is not None and 1000 * (time.perf_counter() - self._began) > self._max_ms
        passed = ""
        for letter in text:
            if self._indent is not None and letter in " \t":
                self._indent += letter
                continue
            self.stopped |= (
                self._indent is not None and letter not in "\r\n" and len(self._indent) < self._min_indent
            )
            if self.stopped:
                break
            passed += self.flush() + letter
            self._indent = "" if letter == "\n" else None
            self.stopped = is_late and letter == "\n"
        return passed

    def flush(self) -> str:
        indent, self._indent = self._indent, None
        return "" if self.stopped else indent or ""
