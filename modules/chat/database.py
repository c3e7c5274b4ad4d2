"""Opens the SQLite file, and brings its schema up to date."""

import sqlite3
import time
from pathlib import Path

from halfbyte.modules.library.errors import BadFile

FILE_NAME = "chats.sqlite"
UNDO_SECONDS = 7 * 24 * 3600  # what was deleted stays in the file this long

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
)


def open_database(path: Path | None) -> sqlite3.Connection:
    """Opens the database and brings it up to date.

    A path of None keeps it in memory. A file of a later version is refused before anything is written.
    """
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
    try:
        database = sqlite3.connect(path or ":memory:")
    except sqlite3.Error as error:
        raise BadFile(f"{path}: {error}; check its permissions, or choose another --user-data-dir") from None
    try:
        _prepare(database)
    except (sqlite3.Error, ValueError) as error:
        database.close()
        raise BadFile(f"{path}: {error}; move it away, or choose another --user-data-dir") from None
    return database


def _prepare(database: sqlite3.Connection) -> None:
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
    # SQLite's own case folding knows ASCII alone.
    database.create_function("casefold", 1, str.casefold, deterministic=True)
