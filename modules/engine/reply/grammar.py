"""Writes the Lark grammar of well-formed calls to a request's tools, in the model's own form."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from halfbyte.modules.engine.reply import schema_types
from halfbyte.modules.engine.reply.form import CallForm, Pair, Pairs
from halfbyte.modules.engine.reply.marks import (
    Mark,
    Slot,
    is_space,
    is_word,
    may_have_space,
    spelled,
    stripped,
)
from halfbyte.modules.engine.reply.schema_types import Schema
from halfbyte.modules.engine.request import Chat, Grammar

MAX_UNORDERED = 64  # the bits of a rule's parameter; an object with more keys may repeat or lack some
MAX_DEPTH = 8  # of values in a form's own syntax; deeper ones are held only to the syntax
MAX_RULES = 20_000  # likewise, for the values after so many rules
TERMINALS = (
    r"WS: /[ \t\n]{1,24}/",
    r"RAW: /(?s:.+)/",
    r"ID: /[A-Za-z0-9_-]{1,32}/",
    r"NUMBER: /[0-9]{1,4}/",
    r"WORD: /[a-z]{1,16}/",
    r"KEY: /[A-Za-z_][A-Za-z0-9_.-]{0,127}/",
    r"QUOTED: /'([^'\\\x00]|\\[\\'nrt\x22])*'/ | /\x22([^\x22\\]|\\[\\nrt\x22])*\x22/",
)
JSON_PAIR = Pair(('"', Slot.KEY, '"', ":", " "), ())
DESCRIBING = ("description", "title", "default", "examples", "$schema", "$comment", "deprecated", "strict")
SIMPLE_OBJECT = {
    *DESCRIBING,
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
}
LIMITING = ("pattern", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minProperties")

Member = Callable[[str | None, Any], str]  # a key, or None for any, and its schema


def call_grammar(form: CallForm, chat: Chat, token_of: Callable[[str], int | None]) -> Grammar:
    """`token_of` gives the id of a token that a grammar cannot match by its spelling."""
    return _Writer(form, token_of, exact=chat.tool_choice.required).grammar(chat)


class _Writer:
    """A required call is laid out exactly as the template would. Otherwise whitespace is the model's."""

    def __init__(self, form: CallForm, token_of: Callable[[str], int | None], exact: bool) -> None:
        self._form, self._token_of, self._exact = form, token_of, exact
        self._names: dict[str, str] = {}  # of the rules, by their bodies
        self._lines: list[str] = []
        self._roots: list[Schema] = []
        self._values: list[tuple[int, Any]] = []  # each JSON value's root and schema
        self._json_rules: dict[tuple[int, str], str] = {}
        self._literals: dict[tuple[int, str, int], str] = {}  # by root, schema and depth
        self._unenforced: set[str] = set()
        self._any_literal = ""

    def grammar(self, chat: Chat) -> Grammar:
        form = self._form
        arguments = {name: self._arguments(schema) for name, schema in chat.parameters.items()}
        heads = form.heads if self._exact else form.heads + form.heads_in_text
        start = self._calls(heads, arguments, first=True)
        if chat.tool_choice.parallel and not self._exact:
            start += f" {self._calls(form.joins, arguments)}*"
        ends = form.ends[:1] if self._exact else form.ends
        start += " " + self._rule(*(self._mark(each) for each in ends)) + " WS?" * (not self._exact)
        lark = "\n".join([f"start: {start}", *self._lines, *TERMINALS])
        parts = {"lark": lark, "roots": self._roots, "values": self._values, "exact": self._exact}
        return Grammar("calls", json.dumps(parts | {"unenforced": sorted(self._unenforced)}), "tools")

    def _rule(self, *alternatives: str, options: str = "") -> str:
        body = f"{options}: " + " | ".join(each or '""' for each in dict.fromkeys(alternatives))
        if body not in self._names:
            self._names[body] = f"rule_{len(self._lines)}"
            self._lines.append(self._names[body] + body)
        return self._names[body]

    def _mark(self, mark: Mark, name: str = "", key: str | None = None) -> str:
        parts = []
        for before, atom, after in zip(("", *mark), mark, (*mark[1:], ""), strict=False):
            if not self._exact and (is_space(atom) or may_have_space(before, atom)):
                parts.append("WS" if is_word(before) and is_word(after) else "WS?")
            if atom is Slot.NAME:
                parts.append(_literal(name))
            elif isinstance(atom, Slot):
                parts.append(_literal(key) if atom is Slot.KEY and key is not None else atom.name)
            elif self._exact or not is_space(atom):
                parts.append(_literal(atom) if (token := self._token_of(atom)) is None else f"<[{token}]>")
        return " ".join(parts)

    def _calls(self, openings: tuple[Mark, ...], arguments: Mapping[str, str], first: bool = False) -> str:
        alternatives = []
        for mark in openings:
            lead = ""
            if (
                first and is_space(mark[0]) and not self._exact
            ):  # so that no other whitespace commits to a call
                lead, mark = f"{_literal(str(mark[0]))}? ", mark[1:]
            before, after = mark[: mark.index(Slot.NAME)], mark[mark.index(Slot.NAME) + 1 :]
            named = (
                f"{_literal(name)} {self._rule(self._mark(after, name))} {own}"
                for name, own in arguments.items()
            )
            alternatives.append(f"{lead}{self._mark(before)} {self._rule(*named)}")
        return self._rule(*alternatives)

    def _json(self, schema: Any) -> str:
        """None is the whole of the tool's. Equal ones share a rule, since a grammar has room for few."""
        if isinstance(schema, Mapping):
            schema = {key: value for key, value in schema.items() if key not in DESCRIBING}
        text, root = json.dumps(schema), len(self._roots) - 1
        key = (root if schema is None or '"$ref"' in text else -1, text)
        if key not in self._json_rules:
            self._json_rules[key] = f"json_{len(self._values)}"
            self._values.append((root, schema))
        return self._json_rules[key]

    def _arguments(self, schema: Schema) -> str:
        self._roots.append(schema)
        if pairs := self._form.pairs:
            own = schema_types.resolved(schema, schema)
            self._unenforced.update(own.keys() - SIMPLE_OBJECT)
            return self._members(own, lambda key, each: self._pair(pairs, key, each, 0), pairs.separator)
        is_closed = "properties" in schema and schema.get("additionalProperties", False) is False
        if not is_closed or not SIMPLE_OBJECT.issuperset(schema):
            return self._json(None)
        if self._exact:
            declared, stated = schema_types.properties_of(schema, schema), schema.get("required")
            undeclared = (
                [key for key in stated if str(key) not in declared] if isinstance(stated, list) else []
            )
            return self._json(
                None if undeclared else {"type": "object", **schema, "additionalProperties": False}
            )

        def member(key: str | None, each: Any) -> str:
            escaped = _literal(key or "")[1:-1]
            return f"{self._mark(JSON_PAIR.before, key=escaped)} {self._json(each)}"

        return self._rule(f'"{{" WS? {self._members(schema, member, (",", " "))} WS? "}}"')

    def _members(self, schema: Schema, member: Member, separator: Mark) -> str:
        """An object's members in any order, each at most once, with none that it does not declare."""
        declared, stated = schema_types.properties_of(schema, self._roots[-1]), schema.get("required")
        required = list(dict.fromkeys(map(str, stated))) if isinstance(stated, list) else []
        keys = [
            *required,
            *(key for key, each in declared.items() if key not in required and each is not False),
        ]
        members = [self._rule(member(key, declared.get(key, True))) for key in keys]
        others = schema.get("additionalProperties", "properties" not in schema and not declared)
        free = [] if others is False else [self._rule(member(None, others))]
        gap = self._mark(separator)
        if len(keys) > MAX_UNORDERED:
            self._unenforced.update(["required"] * bool(required))
            one = self._rule(*members, *free)
            return self._rule("", f"{one} ({gap} {one})*")
        if not (members or free):
            return self._rule("")
        rest = f"rest_{len(self._lines)}"
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        following = [
            f"{gap} {each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members)
        ]
        following += [f"{gap} {each} {rest}::_" for each in free]
        self._lines.append(f"{rest}::_ : {' | '.join([end, *following])}")
        firsts = [f"{each} {rest}::{1 << bit:#x}" for bit, each in enumerate(members)]
        return self._rule(*firsts, *(f"{each} {rest}::0x0" for each in free), *[""] * (not required))

    def _pair(self, pairs: Pairs, key: str | None, schema: Any, depth: int) -> str:
        if pairs.quote is not None:
            return f"{self._mark(pairs.other.before, key=key)} {self._literal_value(pairs, schema, depth)}"
        types, alternatives = schema_types.types_of(schema, self._roots[-1]), []
        if not types or "string" in types:
            before, after = pairs.string.before, pairs.string.after
            value = self._raw(schema, before[len(stripped(before)) :], after, key)
            alternatives.append(f"{self._mark(stripped(before), key=key)} {value}")
        if types != {"string"} and (pairs.string != pairs.other or not alternatives):
            value = self._literal_value(pairs, schema, depth) if pairs.python else self._json(schema)
            value, other = (
                self._rule(value, *_python_words(types & {"boolean"} if len(types) == 1 else frozenset())),
                pairs.other,
            )
            alternatives.append(
                f"{self._mark(other.before, key=key)} {value} {self._mark(other.after, key=key)}"
            )
        return self._rule(*alternatives)

    def _raw(self, schema: Any, space: Mark, after: Mark, key: str | None) -> str:
        """A string with no escapes, the template's whitespace before it, and the mark after it."""
        branches = schema_types.branches(schema, self._roots[-1])
        self._unenforced.update(word for branch in branches for word in LIMITING if word in branch)
        choices = [
            [None] if each.get("type") == "null" else schema_types.constants(each) for each in branches
        ]
        first = _literal(spelled(space)) + "?" * (not self._exact) if space else ""
        if None not in choices and (words := [word for each in choices for word in each or ()]):
            spellings = (_literal(word if isinstance(word, str) else json.dumps(word)) for word in words)
            last = _literal(str(after[0])) + "?" * (not self._exact) if is_space(after[0]) else ""
            return f"{first} {self._rule(*spellings)} {last} {self._mark(stripped(after), key=key)}"
        first *= self._exact
        for index, atom in enumerate(after):
            if isinstance(atom, str) and self._token_of(atom) is not None:
                return f"{first} RAW? {self._mark(after[index:], key=key)}"
        fixed = (
            stripped(after)
            if key is not None or Slot.KEY not in after
            else stripped(after[: after.index(Slot.KEY)])
        )
        rest = self._mark(stripped(after)[len(fixed) :], key=key)
        until = self._rule(f"/(?s:.*)/ {_literal(spelled(fixed, key=key or ''))}", options="[lazy]")
        return f"{first} {until} {rest}"

    def _literal_value(self, pairs: Pairs, schema: Any, depth: int) -> str:
        """A value in Python's syntax, or in one with bare keys and strings between two tokens."""
        key = (len(self._roots), json.dumps(schema), depth)  # a schema that refers to itself repeats a lot
        if key not in self._literals:
            self._literals[key] = self._new_literal(pairs, schema, depth)
        return self._literals[key]

    def _new_literal(self, pairs: Pairs, schema: Any, depth: int) -> str:
        root, alternatives = self._roots[-1], []
        comma = self._mark((",", " ") if pairs.python else (",",))
        for branch in schema_types.branches(schema, root) if depth < MAX_DEPTH else [{}]:
            types = schema_types.types_of(branch, root)
            if not types or len(self._lines) > MAX_RULES:
                alternatives.append(self._anything(pairs))
                continue
            self._unenforced.update(word for word in LIMITING if word in branch)
            if "string" in types:
                alternatives.append(self._string(pairs, branch))
            if "array" in types:
                item = self._literal_value(pairs, branch.get("items"), depth + 1)
                alternatives.append(f'"[" ({item} ({comma} {item})*)? "]"')
            if "object" in types:

                def member(key: str | None, each: Any) -> str:
                    return f"{self._inner_key(pairs, key)} {self._literal_value(pairs, each, depth + 1)}"

                alternatives.append(
                    f'"{{" {self._members(branch, member, (",", " ")[: 1 + pairs.python])} "}}"'
                )
            if scalars := types - {"string", "array", "object"}:
                alternatives.append(self._json({**branch, "type": sorted(scalars)}))
                alternatives += _python_words(scalars) * pairs.python
        return self._rule(*alternatives)

    def _string(self, pairs: Pairs, schema: Schema) -> str:
        if not pairs.python:
            return f"{self._mark((str(pairs.quote),))} {self._raw(schema, (), (str(pairs.quote),), None)}"
        words = [word for word in schema_types.constants(schema) or () if isinstance(word, str)]
        return (
            self._rule(*(_literal(quoted(word)) for word in words for quoted in (repr, _literal)))
            if words
            else "QUOTED"
        )

    def _inner_key(self, pairs: Pairs, key: str | None) -> str:
        if not pairs.python:
            return self._mark(pairs.other.before, key=key)
        return f"{self._string(pairs, {} if key is None else {'const': key})} {self._mark((':', ' '))}"

    def _anything(self, pairs: Pairs) -> str:
        if not self._any_literal:
            own = self._any_literal = "any_literal"
            member, comma = (
                f"{self._inner_key(pairs, None)} {own}",
                self._mark((",", " ")[: 1 + pairs.python]),
            )
            alternatives = [
                self._string(pairs, {}),
                self._json({"type": ["number", "boolean", "null"]}),
                *_python_words(frozenset({"boolean", "null"})) * pairs.python,
                f'"[" ({own} ({comma} {own})*)? "]"',
                f'"{{" ({member} ({comma} {member})*)? "}}"',
            ]
            self._lines.append(f"{own}: {' | '.join(alternatives)}")
        return self._any_literal


def _python_words(types: frozenset[str]) -> list[str]:
    return ['"True"', '"False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL
