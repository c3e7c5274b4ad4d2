"""One user's chats in the database. Every method is one transaction, and sees no other user's rows."""

import dataclasses
import json
import secrets
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from halfbyte.modules.chat.tree import ROOT, Attachment, Node, Tree
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.documents import one_line
from halfbyte.modules.library.errors import NotFound

LONGEST_TITLE = 120
OWN_CHAT = "chat = (SELECT id FROM chats WHERE id = ? AND owner = ?)"


@dataclass(frozen=True, slots=True)
class Summary:
    id: str
    title: str
    updated: float


class History:
    def __init__(self, database: sqlite3.Connection, owner: str) -> None:
        self._database = database
        self.owner = owner

    def summaries(self, search: str = "", limit: int = -1) -> list[Summary]:
        """The newest first. `search` looks in titles and in every version of every message."""
        rows = self._database.execute(
            """SELECT id, title, updated FROM chats WHERE owner = :owner AND deleted IS NULL AND (
                :text = '' OR instr(casefold(title), :text) OR EXISTS (SELECT 1 FROM messages
                    WHERE chat = chats.id AND deleted IS NULL AND instr(casefold(content), :text))
            ) ORDER BY updated DESC LIMIT :limit""",
            {"owner": self.owner, "text": search.strip().casefold(), "limit": limit},
        )
        return [Summary(*row) for row in rows]

    def get(self, chat: str) -> Tree:
        """A deleted chat too: a tab may still show it, and writing to it there brings it back."""
        query = "SELECT title, character FROM chats WHERE id = ? AND owner = ?"
        row = self._database.execute(query, (chat, self.owner)).fetchone()
        if row is None:
            raise NotFound("That chat no longer exists; start a new one")
        rows = self._database.execute(
            """SELECT id, parent, chosen, created, role, content, attachments, details FROM messages
            WHERE chat = ? AND deleted IS NULL ORDER BY id""",
            (chat,),
        )
        return Tree(chat, row[0], Character(**json.loads(row[1])) if row[1] else None, map(_node, rows))

    def create(self, title: str, character: Character | None, nodes: Iterable[Node] = ()) -> str:
        """Stores a new chat and gives its id. `nodes` get new ids; parents come before their children."""
        chat, ids, latest = secrets.token_hex(8), {ROOT: ROOT}, 0.0
        described = json.dumps(dataclasses.asdict(character)) if character else None
        with self._database:
            row = chat, self.owner, _title(title), described
            self._database.execute("INSERT INTO chats VALUES (?, ?, ?, ?, 0, NULL)", row)
            for node in nodes:
                ids[node.id] = self._insert(chat, dataclasses.replace(node, parent=ids[node.parent]))
                latest = max(latest, node.created)
            self._set(chat, updated=min(latest, time.time()) or time.time())
        return chat

    def rename(self, chat: str, title: str) -> None:
        with self._database:
            self._set(chat, title=_title(title))

    def set_deleted(self, chat: str, deleted: bool) -> None:
        with self._database:
            self._set(chat, deleted=time.time() if deleted else None)

    def touch(self, chat: str) -> None:
        with self._database:
            self._set(chat, updated=time.time(), deleted=None)

    def append(self, chat: str, parent: int, *nodes: Node) -> int:
        """Adds messages to a chat.

        Each follows the one before, as its chosen version. Returns the last one's id.
        """
        with self._database:
            self._set(chat, updated=time.time(), deleted=None)
            self._change(chat, "parent", parent, chosen=False)
            for node in nodes:
                parent = self._insert(chat, dataclasses.replace(node, parent=parent, chosen=True))
        return parent

    def rewrite(self, chat: str, message: int, content: str, details: dict[str, Any]) -> None:
        with self._database:
            self._change(chat, "id", message, content=content, details=json.dumps(details))

    def choose(self, chat: str, message: int) -> None:
        """Shows this version and those that lead to it. One that was removed returns with its replies."""
        query = f"SELECT parent, chosen, deleted FROM messages WHERE id = ? AND {OWN_CHAT}"
        restore = "UPDATE messages SET deleted = NULL WHERE chat = ? AND parent = ? AND deleted = ?"
        with self._database:
            while row := self._database.execute(query, (message, chat, self.owner)).fetchone():
                parent, chosen, deleted = row
                if deleted or not chosen:
                    self._change(chat, "parent", parent, chosen=False)
                    self._change(chat, "id", message, chosen=True, deleted=None)
                    self._database.execute(restore, (chat, message, deleted))
                message = parent

    def remove_turn(self, chat: str, message: int, *, delete: bool) -> None:
        """The conversation then ends before it. With `delete` it goes, with its replies, until chosen."""
        deleted = time.time() if delete else None
        with self._database:
            self._change(chat, "id", message, chosen=False, deleted=deleted)
            self._change(chat, "parent", message, deleted=deleted)

    def last_prompt(self, chat: str) -> str | None:
        query = f"SELECT text FROM prompts WHERE {OWN_CHAT}"
        return next((text for (text,) in self._database.execute(query, (chat, self.owner))), None)

    def set_last_prompt(self, chat: str, text: str) -> None:
        query = "REPLACE INTO prompts SELECT id, ? FROM chats WHERE id = ? AND owner = ?"
        with self._database:
            self._database.execute(query, (text, chat, self.owner))

    def get_value(self, name: str, default: Any) -> Any:
        """A JSON value that belongs to the user and to no chat."""
        query = "SELECT value FROM kept WHERE owner = ? AND name = ?"
        row = self._database.execute(query, (self.owner, name)).fetchone()
        return json.loads(row[0]) if row else default

    def set_value(self, name: str, value: object) -> None:
        with self._database:
            self._database.execute(
                "REPLACE INTO kept VALUES (?, ?, ?)", (self.owner, name, json.dumps(value))
            )

    def _insert(self, chat: str, node: Node) -> int:
        attachments = json.dumps([dataclasses.asdict(each) for each in node.attachments])
        place = chat, node.parent, node.chosen, node.created or time.time()
        cursor = self._database.execute(
            "INSERT INTO messages VALUES (NULL, ?, ?, ?, NULL, ?, ?, ?, ?, ?)",
            (*place, node.role, json.dumps(node.details), node.content, attachments),
        )
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    def _set(self, chat: str, **columns: object) -> None:
        query = f"UPDATE chats SET {_assignments(columns)} WHERE id = ? AND owner = ?"
        if not self._database.execute(query, (*columns.values(), chat, self.owner)).rowcount:
            raise NotFound("That chat no longer exists; start a new one")

    def _change(self, chat: str, key: str, value: int, **columns: object) -> None:
        query = f"UPDATE messages SET {_assignments(columns)} WHERE {key} = ? AND {OWN_CHAT}"
        self._database.execute(query, (*columns.values(), value, chat, self.owner))


def _assignments(columns: Iterable[str]) -> str:
    return ", ".join(f"{column} = ?" for column in columns)


def _title(text: str) -> str:
    return one_line(text)[:LONGEST_TITLE] or "Untitled"


def _node(row: tuple[Any, ...]) -> Node:
    id, parent, chosen, created, role, content, attachments, details = row
    return Node(
        id=id,
        parent=parent,
        chosen=bool(chosen),
        created=created,
        role=role,
        content=content,
        attachments=tuple(Attachment(**fields) for fields in json.loads(attachments)),
        details=json.loads(details),
    )
