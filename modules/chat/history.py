"""One user's chats in the database. Every method is one transaction, and sees no other user's rows.

They all wait for the disk, so none belongs on the event loop.
"""

import dataclasses
import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from halfbyte.modules.chat.database import Database
from halfbyte.modules.chat.pictures import Pictures
from halfbyte.modules.chat.tree import ROOT, Attachment, Node, Tree
from halfbyte.modules.library.cards import Character, stored_character
from halfbyte.modules.library.documents import one_line
from halfbyte.modules.library.errors import NotFound

LONGEST_TITLE = 120
KEPT_PROMPTS = 50  # of each chat, since each may be as long as the whole context
OWN_CHAT = "chat = (SELECT id FROM chats WHERE id = ? AND owner = ?)"
OWN_MESSAGE = f"SELECT id FROM messages WHERE id = ? AND {OWN_CHAT}"


@dataclass(frozen=True, slots=True)
class Summary:
    id: str
    title: str
    updated: float
    deleted: float | None


class History:
    def __init__(self, database: Database, owner: str) -> None:
        self._database = database
        self.owner = owner
        self.lock = database.lock
        self.pictures = Pictures(database, owner)

    def summaries(self, search: str = "", limit: int = -1, *, deleted: bool = False) -> list[Summary]:
        """The newest first. `search` looks in titles, and in every version of every message and its files."""
        rows = self._database.read(
            """SELECT id, title, updated, deleted FROM chats
            WHERE owner = :owner AND (deleted IS NOT NULL) = :deleted AND (
                :text = '' OR instr(casefold(title), :text) OR EXISTS (
                    SELECT 1 FROM messages WHERE chat = chats.id AND deleted IS NULL AND (
                        instr(casefold(content), :text)
                        OR attachments != '[]' AND instr(casefold(attached_text(attachments)), :text)))
            ) ORDER BY coalesce(deleted, updated) DESC LIMIT :limit""",
            {"owner": self.owner, "text": search.strip().casefold(), "limit": limit, "deleted": deleted},
        )
        return [Summary(*row) for row in rows]

    def get(self, chat: str) -> Tree:
        """A deleted chat too: a tab may still show it, and writing to it there brings it back."""
        query = "SELECT title, character FROM chats WHERE id = ? AND owner = ?"
        found = self._database.read(query, (chat, self.owner))
        if not found:
            raise NotFound("That chat no longer exists; start a new one")
        rows = self._database.read(
            """SELECT id, parent, chosen, created, role, content, attachments, details FROM messages
            WHERE chat = ? AND deleted IS NULL ORDER BY id""",
            (chat,),
        )
        title, character = found[0]
        return Tree(chat, title, character and stored_character(json.loads(character)), map(_node, rows))

    def create(self, title: str, character: Character | None, nodes: Iterable[Node] = ()) -> str:
        """Stores a new chat and gives its id. `nodes` get new ids; parents come before their children."""
        chat, ids, latest = secrets.token_hex(8), {ROOT: ROOT}, 0.0
        described = json.dumps(character.document()) if character else None
        with self._database.writing():
            row = chat, self.owner, _title(title), described
            self._database.execute("INSERT INTO chats VALUES (?, ?, ?, ?, 0, NULL)", row)
            for node in nodes:
                ids[node.id] = self._insert(chat, dataclasses.replace(node, parent=ids[node.parent]))
                latest = max(latest, node.created)
            self._set(chat, updated=min(latest, time.time()) or time.time())
        return chat

    def rename(self, chat: str, title: str) -> None:
        with self._database.writing():
            self._set(chat, title=_title(title))

    def set_deleted(self, chat: str, deleted: bool) -> None:
        with self._database.writing():
            self._set(chat, deleted=time.time() if deleted else None)

    def touch(self, chat: str) -> None:
        with self._database.writing():
            self._set(chat, updated=time.time(), deleted=None)

    def append(self, chat: str, parent: int, *nodes: Node) -> int:
        """Adds messages to a chat.

        Each follows the one before, as its chosen version. Returns the last one's id.
        """
        with self._database.writing():
            self._set(chat, updated=time.time(), deleted=None)
            self._change(chat, "parent", parent, chosen=False)
            for node in nodes:
                parent = self._insert(chat, dataclasses.replace(node, parent=parent, chosen=True))
        return parent

    def rewrite(self, chat: str, message: int, content: str, details: dict[str, Any]) -> None:
        with self._database.writing():
            self._change(chat, "id", message, content=content, details=json.dumps(details))

    def choose(self, chat: str, message: int) -> None:
        """Shows this version and those that lead to it. One that was removed returns with its replies."""
        query = f"SELECT parent, chosen, deleted FROM messages WHERE id = ? AND {OWN_CHAT}"
        restore = "UPDATE messages SET deleted = NULL WHERE chat = ? AND parent = ? AND deleted = ?"
        with self._database.writing():
            while row := self._database.execute(query, (message, chat, self.owner)).fetchone():
                parent, chosen, deleted = row
                if deleted or not chosen:
                    self._change(chat, "parent", parent, chosen=False)
                    self._change(chat, "id", message, chosen=True, deleted=None)
                    self._database.execute(restore, (chat, message, deleted))
                message = parent

    def remove_turn(self, chat: str, message: int, *, delete: bool, instead: int | None = None) -> None:
        """The conversation then goes on with the version `instead`, or ends before it.

        With `delete` it goes, with its replies, until it is chosen again.
        """
        deleted = time.time() if delete else None
        with self._database.writing():
            self._change(chat, "id", message, chosen=False, deleted=deleted)
            if delete:
                self._change(chat, "parent", message, deleted=deleted)
            if instead is not None:
                self._change(chat, "id", instead, chosen=True)

    def prompt(self, chat: str, message: int) -> str | None:
        """What the model was given when it last wrote in this reply."""
        query = f"SELECT text FROM prompts WHERE message = ({OWN_MESSAGE})"
        return next((text for (text,) in self._database.read(query, (message, chat, self.owner))), None)

    def set_prompt(self, chat: str, message: int, text: str) -> None:
        with self._database.writing():
            self._database.execute(
                f"REPLACE INTO prompts (message, text) SELECT id, ? FROM ({OWN_MESSAGE})",
                (text, message, chat, self.owner),
            )
            self._database.execute(
                f"""DELETE FROM prompts WHERE id IN (
                    SELECT prompts.id FROM prompts JOIN messages ON messages.id = message
                    WHERE {OWN_CHAT} ORDER BY prompts.id DESC LIMIT -1 OFFSET ?)""",
                (chat, self.owner, KEPT_PROMPTS),
            )

    def get_value(self, name: str, default: Any) -> Any:
        """A JSON value that belongs to the user and to no chat."""
        query = "SELECT value FROM kept WHERE owner = ? AND name = ?"
        return next(
            (json.loads(value) for (value,) in self._database.read(query, (self.owner, name))), default
        )

    def set_value(self, name: str, value: object) -> None:
        with self._database.writing():
            self._database.execute(
                "REPLACE INTO kept VALUES (?, ?, ?)", (self.owner, name, json.dumps(value))
            )

    def drafts(self) -> dict[str, Any]:
        """What has been typed in the page and not yet sent or saved, as JSON that only the page reads."""
        rows = self._database.read("SELECT name, value FROM drafts WHERE owner = ?", (self.owner,))
        return {name: json.loads(value) for name, value in rows}

    def set_draft(self, name: str, value: object) -> None:
        """None removes it."""
        with self._database.writing():
            self._database.execute("DELETE FROM drafts WHERE owner = ? AND name = ?", (self.owner, name))
            if value is not None:
                row = self.owner, name, json.dumps(value)
                self._database.execute("INSERT INTO drafts VALUES (?, ?, ?)", row)

    def _insert(self, chat: str, node: Node) -> int:
        attachments = json.dumps([each.document() for each in node.attachments])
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


def rename_character(database: Database, old: str, new: str) -> None:
    """Gives a character its new name in every user's chats and settings, which know it by that alone."""
    with database.writing():
        database.execute(
            """UPDATE chats SET character = json_set(character, '$.name', :new)
            WHERE json_extract(character, '$.name') = :old""",
            {"old": old, "new": new},
        )
        database.execute(
            """UPDATE kept SET value = json_set(value, '$.character[1]', :new)
            WHERE name = 'preferences' AND json_extract(value, '$.character[1]') = :old""",
            {"old": old, "new": new},
        )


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
