import shutil
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from halfbyte.modules.chat import database
from halfbyte.modules.chat.history import History
from halfbyte.modules.chat.tree import Attachment, Node
from halfbyte.modules.library.errors import BadFile
from tests.released.release import DATA


def add_chat(history, title, text="hello"):
    return history.create(title, None, [Node(id=1, role="user", content=text)])


def test_search_ignores_case_in_any_script_and_takes_its_text_literally(account):
    add_chat(account.history, "Greek", "ΣΟΦΊΑ costs 100%")
    add_chat(account.history, "It's other")
    for search, titles in [("σοφία", ["Greek"]), ("%", ["Greek"]), ("'S O", ["It's other"]), ("_", [])]:
        assert [summary.title for summary in account.history.summaries(search)] == titles


def test_a_deleted_chat_leaves_the_file_once_it_is_too_late_to_undo(tmp_path, monkeypatch):
    def rows():
        with closing(database.open_database(tmp_path / "db")) as reopened:
            return reopened.execute("SELECT count(*) FROM messages").fetchone()[0]

    history = History(database.open_database(tmp_path / "db"), "")
    add_chat(history, "kept")
    history.set_deleted(gone := add_chat(history, "gone"), True)
    for name in (f"chat/{gone}/text", "chat/new/text"):
        history.set_draft(name, "typed")
    assert rows() == 2
    assert [summary.id for summary in history.summaries(deleted=True)] == [gone]
    monkeypatch.setattr(database, "UNDO_SECONDS", -1)
    assert rows() == 1
    assert history.drafts() == {"chat/new/text": "typed"}


def test_an_older_schema_is_migrated_whole_or_not_at_all(tmp_path, monkeypatch):
    path, first = tmp_path / "db", database.MIGRATIONS
    with closing(database.open_database(path)) as old:
        add_chat(History(old, ""), "old")
    adding = "ALTER TABLE chats ADD COLUMN pinned"
    monkeypatch.setattr(database, "MIGRATIONS", (*first, f"{adding}; nonsense"))
    with pytest.raises(BadFile):
        database.open_database(path)
    monkeypatch.setattr(database, "MIGRATIONS", (*first, adding))
    new = database.open_database(path)
    assert new.execute("SELECT title, pinned FROM chats").fetchall() == [("old", None)]
    assert new.execute("PRAGMA user_version").fetchone() == (len(first) + 1,)


@pytest.mark.parametrize("fault", ["newer halfbyte", "not a database"])
def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(tmp_path, fault):
    path = tmp_path / "db"
    if fault == "newer halfbyte":
        with closing(sqlite3.connect(path)) as newer:
            newer.execute("PRAGMA user_version = 99")
    else:
        path.write_bytes(b"precious" * 100)
    before = path.read_bytes()
    with pytest.raises(BadFile, match=f"{path}: .*{fault}") as refusal:
        database.open_database(path)
    assert ("move it away" in str(refusal.value)) == (fault == "not a database")
    assert path.read_bytes() == before


def test_with_no_saving_nothing_reaches_the_disk(open_workspace, tmp_path):
    history = open_workspace(saves_chats=False).account("guest").history
    add_chat(history, "passing")
    assert len(history.summaries()) == 1
    assert list(tmp_path.iterdir()) == []


def test_search_looks_in_attachments_and_their_names(account):
    files = (Attachment("Größe.txt", 'a\0 "Quoted"\n ΣΟΦΊΑ'),)
    account.history.create("found", None, [Node(id=1, role="user", content="", attachments=files)])
    found = [bool(account.history.summaries(text)) for text in ("GRÖSSE", '"quoted"', "σοφία", "name", "u03")]
    assert found == [True, True, True, False, False]


def test_a_database_that_is_busy_or_out_of_reach_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0)
    with closing(sqlite3.connect(tmp_path / "db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(
            BadFile, match=r"locked; another program is using it, so close that and start again$"
        ):
            database.open_database(tmp_path / "db")
    with pytest.raises(BadFile, match="check its permissions"):
        database.open_database(tmp_path)


def test_the_released_database_is_migrated_with_every_row(tmp_path):
    def rows(connection, query):
        return connection.execute(query).fetchall()

    path = shutil.copy(DATA / "user_data/chats.sqlite", tmp_path)
    tables = [f"SELECT * FROM {table}" for table in ("chats", "messages", "kept")]
    with closing(sqlite3.connect(path)) as old, old:
        for table in ("chats", "messages"):  # or they would be too old to keep
            old.execute(f"UPDATE {table} SET deleted = ? WHERE deleted IS NOT NULL", [time.time()])
        before, prompts = [rows(old, query) for query in tables], rows(old, "SELECT chat, text FROM prompts")
        assert rows(old, "PRAGMA user_version") == [(1,)]
    with closing(database.open_database(tmp_path / "chats.sqlite")) as new:
        assert [rows(new, query) for query in tables] == before
        moved = rows(new, "SELECT chat, text FROM prompts JOIN messages ON messages.id = message")
        assert (sorted(moved), rows(new, "PRAGMA user_version")) == (sorted(prompts), [(3,)])
        assert History(new, "").prompt("58fa4be656a8f3c7", 7).endswith("Again hello")
        assert History(new, "").get("d0d01006935e5acc").character.greeting == "Bonsoir, {{user}} 🌊"


def test_reading_does_not_wait_for_a_long_write(tmp_path):
    with closing(database.open_database(tmp_path / "db")) as shared:
        history, titles = History(shared, ""), []
        add_chat(history, "old")
        with shared.writing():
            shared.execute("UPDATE chats SET title = 'new'")
            reader = threading.Thread(target=lambda: titles.append(history.summaries()[0].title))
            reader.start()
            reader.join(60)
        assert titles == ["old"]
