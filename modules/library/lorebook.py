"""A character's lorebook: notes that join its context when the chat mentions their keys."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from halfbyte.modules.library.documents import Document, boolean_field, number_field, text_field, text_list

SCANNED_MESSAGES = 4  # unless the book says otherwise
SCANNED_CHARACTERS = 20_000
RECURSIVE_ROUNDS = 3
CHARACTERS_PER_TOKEN = 4  # for the budget, since no tokenizer is at hand


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One note. The fields are named as in a Tavern card."""

    content: str
    keys: tuple[str, ...] = ()
    secondary_keys: tuple[str, ...] = ()
    selective: bool = False  # it takes one of the secondary keys as well
    constant: bool = False  # it needs no key
    enabled: bool = True
    case_sensitive: bool = False
    position: str = "after_char"  # or "before_char"
    insertion_order: float = 0.0
    priority: float = 0.0  # the lowest go first when the budget is spent
    name: str = ""

    def applies(self, text: str, folded: str) -> bool:
        def mentions(keys: Sequence[str]) -> bool:
            return any(key in text if self.case_sensitive else key.casefold() in folded for key in keys)

        needs_second = self.selective and self.secondary_keys
        found = self.constant or (mentions(self.keys) and (not needs_second or mentions(self.secondary_keys)))
        return self.enabled and found


@dataclass(frozen=True, slots=True, kw_only=True)
class Lorebook:
    entries: tuple[Entry, ...] = ()
    scan_depth: int = SCANNED_MESSAGES
    token_budget: int = 0  # 0 is no limit
    recursive_scanning: bool = False  # a note may mention the keys of another
    name: str = ""

    def around(self, context: str, messages: Sequence[str]) -> str:
        """The context, with the notes that the latest of these messages call for."""
        notes = sorted(self._within_budget(self._mentioned(messages)), key=lambda note: note.insertion_order)
        before = [note.content for note in notes if note.position == "before_char"]
        after = [note.content for note in notes if note.position != "before_char"]
        return "\n".join(filter(None, [*before, context, *after]))

    def document(self) -> Document:
        entries = [
            dataclasses.asdict(entry) | {"keys": [*entry.keys], "secondary_keys": [*entry.secondary_keys]}
            for entry in self.entries
        ]
        return dataclasses.asdict(dataclasses.replace(self, entries=())) | {"entries": entries}

    def _mentioned(self, messages: Sequence[str]) -> list[Entry]:
        latest = messages[max(0, len(messages) - self.scan_depth) :]
        said, found = "\n".join(latest)[-SCANNED_CHARACTERS:], list[Entry]()
        for _ in range(RECURSIVE_ROUNDS if self.recursive_scanning else 1):
            text = said + "\n" + "\n".join(entry.content for entry in found)[:SCANNED_CHARACTERS]
            folded = text.casefold()
            found = [entry for entry in self.entries if entry.applies(text, folded)]
        return found

    def _within_budget(self, entries: list[Entry]) -> list[Entry]:
        if not self.token_budget:
            return entries
        kept, room = [], self.token_budget * CHARACTERS_PER_TOKEN
        for entry in sorted(entries, key=lambda entry: -entry.priority):
            if len(entry.content) <= room:
                kept.append(entry)
                room -= len(entry.content)
        return kept


def lorebook_from(value: object) -> Lorebook:
    """From a card's `character_book`."""
    book = _fields(value or {})
    entries = book.get("entries", [])
    if not isinstance(entries, list | dict):
        raise ValueError("the entries of character_book should be a list")
    return Lorebook(
        entries=tuple(map(_entry, entries.values() if isinstance(entries, dict) else entries)),
        scan_depth=int(number_field(book, "scan_depth", SCANNED_MESSAGES)),
        token_budget=max(0, int(number_field(book, "token_budget", 0))),
        recursive_scanning=boolean_field(book, "recursive_scanning", False),
        name=text_field(book, "name"),
    )


def _entry(value: object) -> Entry:
    """The second spellings are those of SillyTavern's own lorebooks."""
    entry = _fields(value)
    return Entry(
        content=text_field(entry, "content").strip(),
        keys=_keys(entry, "keys") or _keys(entry, "key"),
        secondary_keys=_keys(entry, "secondary_keys") or _keys(entry, "keysecondary"),
        selective=boolean_field(entry, "selective", False),
        constant=boolean_field(entry, "constant", False),
        enabled=boolean_field(entry, "enabled", not boolean_field(entry, "disable", False)),
        case_sensitive=boolean_field(entry, "case_sensitive", False),
        position="before_char" if text_field(entry, "position") in ("before_char", "0") else "after_char",
        insertion_order=number_field(entry, "insertion_order", number_field(entry, "order", 0.0)),
        priority=number_field(entry, "priority", 0.0),
        name=text_field(entry, "name", "comment"),
    )


def _keys(entry: Document, key: str) -> tuple[str, ...]:
    """A list, or one text with commas."""
    value = entry.get(key)
    return text_list({key: value.split(",") if isinstance(value, str) else value}, key)


def _fields(value: object) -> Document:
    if not isinstance(value, dict):
        raise ValueError("character_book and each of its entries should be an object")
    return {key: field for key, field in value.items() if field not in (None, "")}
