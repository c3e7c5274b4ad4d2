import json
import time

import pytest

from halfbyte.loaders.pictures import open_picture
from halfbyte.modules.chat import database
from halfbyte.modules.chat.attachments import read_picture
from halfbyte.modules.chat.chat_files import read_chat, to_json
from halfbyte.modules.chat.history import History
from halfbyte.modules.chat.prompts import chat_prompt
from halfbyte.modules.chat.tree import Node
from halfbyte.modules.library.errors import BadFile, NotFound
from halfbyte.modules.library.preferences import Preferences
from tests.photos import RED, halves, saved, turned


def said(history, *files, **fields):
    attached = tuple(read_picture("a.png", each, history.pictures) for each in files)
    return Node(**{"id": 1, "role": "user", "content": "", "attachments": attached, **fields})


def test_a_photo_is_kept_upright_and_smaller_with_no_metadata(account):
    data = account.history.pictures.get(account.history.pictures.add(turned((4000, 3000))))
    image = open_picture(data)
    assert image.size == (2581, 1936) and image.getpixel((9, 9)) == pytest.approx(RED, abs=4)
    assert b"at home" not in data


def test_a_screenshot_keeps_every_pixel_and_is_its_owners_alone(workspace, account):
    picture = account.history.pictures.add(saved())
    assert open_picture(account.history.pictures.get(picture)).tobytes() == halves().tobytes()
    with pytest.raises(NotFound):
        workspace.account("another").history.pictures.get(picture)


def test_an_export_holds_each_picture_once_and_imports_whole(workspace, account):
    history, other = account.history, workspace.account("another").history
    tree = history.get(history.create("Cats", None, [said(history, saved(), turned(), saved())]))
    exported = to_json(tree, history.pictures)
    document = json.loads(exported)
    assert (document["halfbyte"], len(document["pictures"])) == (3, 2)
    imported = read_chat("cats.json", exported, "User", other.pictures)
    assert imported.nodes[1].attachments == tree.path()[0].attachments
    assert all(other.pictures.get(each) == history.pictures.get(each) for each in document["pictures"])
    for pictures, words in (
        ({}, "lacks the picture"),
        (dict.fromkeys(document["pictures"], "AAAA"), "cannot be read"),
    ):
        with pytest.raises(BadFile, match=words):
            read_chat(
                "cats.json", json.dumps(document | {"pictures": pictures}).encode(), "User", other.pictures
            )


def test_only_the_newest_messages_pictures_must_be_seen(account):
    history = account.history
    path = [
        said(history, saved()),
        Node(role="assistant", content="A flag."),
        said(history, turned(), content="And?"),
    ]
    chat, _ = chat_prompt(path, None, Preferences(), None, pictures=history.pictures)
    assert [(each.content, [one.optional for one in each.pictures]) for each in chat.messages] == [
        ("", [True]),
        ("A flag.", []),
        ("And?", [False]),
    ]


def test_a_picture_leaves_the_file_once_no_message_or_draft_has_it(tmp_path, monkeypatch):
    history = History(first := database.open_database(tmp_path / "db"), "ann")
    history.create("Kept", None, [node := said(history, saved())])
    drafted, unused = history.pictures.add(turned()), history.pictures.add(saved(halves((8, 8))))
    history.set_draft("chat/new/files", [{"picture": drafted}])
    first.close()
    later = time.time() + database.UNDO_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    second = database.open_database(tmp_path / "db")
    left = {id for (id,) in second.read("SELECT id FROM pictures")}
    second.close()
    assert left == {node.attachments[0].picture, drafted} and unused not in left
