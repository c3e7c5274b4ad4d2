import sqlite3
from contextlib import closing

import pytest

from halfbyte.modules.chat import database
from halfbyte.modules.chat.history import History
from halfbyte.modules.chat.tree import Node
from halfbyte.modules.library.errors import BadFile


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
    history.set_deleted(add_chat(history, "gone"), True)
    assert rows() == 2
    monkeypatch.setattr(database, "UNDO_SECONDS", -1)
    assert rows() == 1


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
    with pytest.raises(BadFile, match=f"{path}: .*{fault}"):
        database.open_database(path)
    assert path.read_bytes() == before


def test_with_no_saving_nothing_reaches_the_disk(open_workspace, tmp_path):
    history = open_workspace(saves_chats=False).account("guest").history
    add_chat(history, "passing")
    assert len(history.summaries()) == 1
    assert list(tmp_path.iterdir()) == []
