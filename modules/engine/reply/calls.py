"""Reads the calls in the end of a reply. What turns out to be no call stays text."""

import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from halfbyte.loaders.tokenizer.tokenizer import SURROGATE
from halfbyte.modules.engine.reply import schema_types, values
from halfbyte.modules.engine.reply.form import Form
from halfbyte.modules.engine.reply.patterns import Pattern, patterns_of
from halfbyte.modules.engine.reply.schema_types import Schema
from halfbyte.modules.engine.request import ToolCall

MAX_FALSE_STARTS = 64  # each may cost a pass over the reply; after so many the rest is text


@dataclass(frozen=True, slots=True)
class Read:
    calls: list[ToolCall]
    end: int


class CallReader:
    def __init__(self, form: Form, schemas: Mapping[str, Schema]) -> None:
        """`schemas` are the parameters of each tool, by its name."""
        assert form.calls is not None
        self._patterns, self._pairs, self._schemas = patterns_of(form), form.calls.pairs, schemas
        self._spellings = form.alphabet.spellings
        self._in_json = {letter: json.dumps(text)[1:-1] for letter, text in self._spellings.items()}

    def head(self, text: str, start: int = 0) -> regex.Match[str] | None:
        return self._named(self._patterns.heads, text, start)

    def is_sure(self, text: str) -> bool:
        """Whether what starts so can only be a call."""
        triggers = self._patterns.triggers
        return bool(triggers and triggers.match(text)) or self.head(text) is not None

    def read(self, text: str, ended: bool) -> tuple[str, list[ToolCall]]:
        """The text among the calls, and the calls. A reply that `ended` itself may lack a last mark."""
        rest, calls, position, false_starts = "", list[ToolCall](), 0, 0
        next_call = self._patterns.next_call
        while position < len(text):
            if read := self._learned(text, position, ended) or self._loose(text, position):
                calls, position = calls + read.calls, read.end
                continue
            false_starts += 1
            skipped = len(text) - len(text[position:].lstrip()) + 1
            following = (
                next_call.search(text, skipped) if next_call and false_starts < MAX_FALSE_STARTS else None
            )
            end = following.start() if following else len(text)
            rest, position = rest + text[position:end], end
        return (rest.rstrip(), calls) if calls else (text, [])

    def unfinished(self, text: str) -> ToolCall | None:
        """A call that was cut short, with as much of its arguments as there is."""
        if not (head := self.head(text)):
            return None
        if self._pairs is None:
            return _call(head["name"], text[head.end() :].translate(self._in_json))
        arguments, _ = self._pair_arguments(text, head.end(), self._schemas[head["name"]])
        return _call(head["name"], values.as_json(arguments).removesuffix("}"))

    def _named(self, patterns: Iterable[Pattern], text: str, start: int) -> regex.Match[str] | None:
        found = (each.match(text, start) for each in patterns)
        return max(
            (each for each in found if each and each["name"] in self._schemas),
            key=lambda each: each.end(),
            default=None,
        )

    def _learned(self, text: str, start: int, ended: bool) -> Read | None:
        patterns, calls, end = self._patterns, list[ToolCall](), start
        opening = self.head(text, start)
        while opening and (parsed := self._arguments(text, opening.end(), opening["name"])):
            arguments, position = parsed
            closed = [found.end() for each in patterns.ends if (found := each.match(text, position))]
            if ended and any(
                each.fullmatch(text.rstrip(), min(position, len(text.rstrip())), partial=True)
                for each in patterns.ends
            ):
                closed.append(len(text))
            following = self._named(patterns.joins, text, position)
            if not (closed or following):
                break
            calls.append(_call(opening["name"], arguments))
            opening, end = following, max(closed, default=position)
        return Read(calls, end) if calls else None

    def _arguments(self, text: str, start: int, name: str) -> tuple[str, int] | None:
        if self._pairs is not None:
            arguments, end = self._pair_arguments(text, start, self._schemas[name])
            return values.as_json(arguments), end
        found = self._json(text, start)
        return (found[1], found[2]) if found and isinstance(found[0], dict) else None

    def _json(self, text: str, start: int) -> tuple[Any, str, int] | None:
        """A value, its usual spelling, and where it ends."""
        start = len(text) - len(text[start:].lstrip())
        try:
            end = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
            value = values.from_json(text[start:end].translate(self._in_json))
            return value, values.as_json(value), end
        except (ValueError, RecursionError):
            return None

    def _loose(self, text: str, start: int) -> Read | None:
        """An object with a name and arguments in any order, or a list of them, in Hermes' tags or bare."""
        opening = self._patterns.loose_opens.match(text, start)
        assert opening is not None
        if not (found := self._json(text, opening.end())):
            return None
        calls = []
        for call in found[0] if isinstance(found[0], list) else [found[0]]:
            if (
                not isinstance(call, dict)
                or not isinstance(name := call.get("name"), str)
                or name not in self._schemas
            ):
                return None
            arguments = call.get("arguments", call.get("parameters", {}))
            if not isinstance(arguments, str) or SURROGATE.search(arguments):
                arguments = values.as_json(arguments)
            calls.append(_call(name, arguments))
        closing = self._patterns.loose_closes.match(text, found[2])
        assert closing is not None
        return Read(calls, closing.end()) if calls else None

    def _pair_arguments(self, text: str, position: int, schema: Schema) -> tuple[dict[str, Any], int]:
        arguments, properties = {}, schema_types.properties_of(schema, schema)
        assert self._pairs is not None
        read = self._bare_pair if self._pairs.quote is None else self._literal_pair
        while pair := read(text, position, schema, properties):
            key, value, position = pair
            arguments[key] = value
        return arguments, position

    def _literal_pair(self, text: str, start: int, *_: Schema) -> tuple[str, Any, int] | None:
        assert self._pairs is not None
        if not (before := self._patterns.other.before.match(text, start)):
            return None
        quote = None if self._pairs.python else self._pairs.quote
        rest = text[before.end() :]
        try:
            value, length = values.literal(rest.translate(self._spellings), 0, quote)
            values.as_json(value)
        except values.UNREADABLE:
            return None
        end = before.end()
        while length > 0:  # a token's spelling is longer than its stand-in
            length, end = length - len(self._spellings.get(ord(text[end]), " ")), end + 1
        return before["key"].strip(), value, end

    def _bare_pair(
        self, text: str, start: int, root: Schema, properties: Schema
    ) -> tuple[str, Any, int] | None:
        patterns = self._patterns
        if any(each.match(text, start) for each in patterns.ends):
            return None
        for pair in (patterns.string, patterns.other):
            if not (before := pair.before.match(text, start)):
                continue
            # A value may hold the mark that ends one, such as in a file about calls.
            afters = (
                each for each in pair.after.finditer(text, before.end()) if self._goes_on(text, each.end())
            )
            if not (after := next(afters, None)):
                return None
            key, value = before["key"].strip(), text[before.end() : after.start()].translate(self._spellings)
            types = schema_types.types_of(properties.get(key), root)
            if pair is patterns.string and pair != patterns.other and (not types or "string" in types):
                types = frozenset({"string"})  # the mark says so
            return key, values.bare_value(value, types), after.end()
        return None

    def _goes_on(self, text: str, position: int) -> bool:
        patterns = self._patterns
        following = (patterns.string.before, patterns.other.before, *patterns.joins, *patterns.ends)
        return any(each.match(text, position, partial=True) for each in following)


def _call(name: str, arguments: str) -> ToolCall:
    return ToolCall(uuid.uuid4().hex[:9], name, arguments)  # Mistral's templates demand nine characters
