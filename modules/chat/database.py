"""Opens the SQLite file, and brings its schema up to date."""

import contextlib
import json
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from halfbyte.modules.library.errors import BadFile

FILE_NAME = "chats.sqlite"
UNDO_SECONDS = 7 * 24 * 3600  # what was deleted stays in the file this long
WAIT_SECONDS = 5.0  # for another program's lock

# Entry N takes the schema from version N to N + 1. Append to it; never change an entry.
MIGRATIONS = (
    """
    CREATE TABLE chats (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, title TEXT NOT NULL, character TEXT,
        updated REAL NOT NULL, deleted REAL
    );
    CREATE INDEX chats_by_owner ON chats (owner, updated);
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
        parent INTEGER NOT NULL, chosen INTEGER NOT NULL, deleted REAL, created REAL NOT NULL,
        role TEXT NOT NULL, details TEXT NOT NULL, content TEXT NOT NULL, attachments TEXT NOT NULL
    );
    CREATE INDEX messages_by_chat ON messages (chat, parent);
    CREATE TABLE prompts (chat TEXT PRIMARY KEY REFERENCES chats ON DELETE CASCADE, text TEXT NOT NULL);
    CREATE TABLE kept (owner TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (owner, name));
    """,
    # A prompt for each reply, where the chat's one becomes that of its newest; and the drafts.
    """
    ALTER TABLE prompts RENAME TO latest_prompts;
    CREATE TABLE prompts (
        id INTEGER PRIMARY KEY, message INTEGER NOT NULL UNIQUE REFERENCES messages ON DELETE CASCADE,
        text TEXT NOT NULL
    );
    INSERT INTO prompts (message, text) SELECT max(id), text FROM latest_prompts JOIN messages USING (chat)
        WHERE role = 'assistant' GROUP BY chat;
    DROP TABLE latest_prompts;
    CREATE TABLE drafts (owner TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (owner, name));
    CREATE TRIGGER drafts_go_with_their_chat AFTER DELETE ON chats BEGIN
        DELETE FROM drafts WHERE owner = old.owner AND name GLOB 'chat/' || old.id || '/*';
    END
    """,
    # An attachment may name a picture.
    """
    CREATE TABLE pictures (
        owner TEXT, id TEXT, added REAL NOT NULL, thumbnail BLOB NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (owner, id)
    )
    """,
)

UNUSED_PICTURES = """
    DELETE FROM pictures WHERE added < ? AND (owner, id) NOT IN (
        SELECT owner, json_extract(file.value, '$.picture') AS picture
        FROM messages JOIN chats ON chats.id = chat, json_each(attachments) AS file WHERE picture IS NOT NULL
    ) AND NOT EXISTS (SELECT 1 FROM drafts WHERE drafts.owner = pictures.owner AND instr(value, pictures.id))
"""

DAMAGED = "it is damaged, so move it away to start a new one"
IN_USE = "another program is using it, so close that and start again"
NOT_ALLOWED = "check its permissions and its folder's, or choose another --user-data-dir"
# By SQLite's primary result code.
ADVICE = {
    sqlite3.SQLITE_CORRUPT: DAMAGED,
    sqlite3.SQLITE_NOTADB: DAMAGED,
    sqlite3.SQLITE_BUSY: IN_USE,
    sqlite3.SQLITE_LOCKED: IN_USE,
    sqlite3.SQLITE_CANTOPEN: NOT_ALLOWED,
    sqlite3.SQLITE_PERM: NOT_ALLOWED,
    sqlite3.SQLITE_READONLY: NOT_ALLOWED,
    sqlite3.SQLITE_FULL: "free some space on its disk, and start again",
    sqlite3.SQLITE_IOERR: "check that its disk is there and has room, and start again",
}


class Database(sqlite3.Connection):
    """A connection that threads share. They write in turn, and read beside each other and the writer."""

    def __init__(self, path: Path | None) -> None:
        super().__init__(path or ":memory:", WAIT_SECONDS, check_same_thread=False)
        self.lock = threading.RLock()  # hold it from a read until the write that relies on it
        self._path = path
        self._idle_readers: deque[Database] = deque()
        # SQLite's own case folding knows ASCII alone.
        self.create_function("casefold", 1, str.casefold, deterministic=True)
        self.create_function("attached_text", 1, _attached_text, deterministic=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction."""
        with self.lock, self:
            yield

    def read(self, query: str, values: Sequence[object] | Mapping[str, object] = ()) -> list[Any]:
        """The rows, as of the last transaction that has ended."""
        if self._path is None:  # no other connection can reach its memory
            with self.lock:
                return self.execute(query, values).fetchall()
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = Database(self._path)
        try:
            return reader.execute(query, values).fetchall()
        finally:
            self._idle_readers.append(reader)

    def close(self) -> None:
        while self._idle_readers:
            self._idle_readers.pop().close()
        with self.lock:
            super().close()


def open_database(path: Path | None) -> Database:
    """Opens the database and brings it up to date.

    A path of None keeps it in memory. A file of a later version is refused before anything is written.
    """
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
    try:
        with contextlib.ExitStack() as on_failure:
            database = on_failure.enter_context(contextlib.closing(Database(path)))
            _prepare(database)
            on_failure.pop_all()
    except sqlite3.Error as error:
        advice = ADVICE.get(error.sqlite_errorcode & 0xFF, "start again, or choose another --user-data-dir")
        raise BadFile(f"{path}: {error}; {advice}") from None
    except ValueError as error:
        raise BadFile(f"{path}: {error}, or choose another --user-data-dir") from None
    return database


def _prepare(database: Database) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise ValueError(f"a newer halfbyte wrote it (schema {version}, not {len(MIGRATIONS)}), so upgrade")
    # A commit then reaches the system without waiting for the disk: quick, and safe from a killed process.
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    database.execute("PRAGMA foreign_keys = ON")
    for reached, script in enumerate(MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {reached}; COMMIT")
    with database:
        for table in ("chats", "messages"):
            database.execute(f"DELETE FROM {table} WHERE deleted < ?", (time.time() - UNDO_SECONDS,))
        database.execute(UNUSED_PICTURES, (time.time() - UNDO_SECONDS,))


def _attached_text(attachments: str) -> str:
    return "\n".join(each[key] for each in json.loads(attachments) for key in ("name", "text"))
