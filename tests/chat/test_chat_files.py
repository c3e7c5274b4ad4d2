import contextlib
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfbyte.modules.chat import chat_files
from halfbyte.modules.chat.attachments import read_attachment
from halfbyte.modules.chat.chat_files import read_chat, to_json, to_markdown
from halfbyte.modules.chat.tree import Attachment, Node
from halfbyte.modules.library.cards import Character, read_card
from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.preferences import read_settings
from halfbyte.modules.library.presets import read_preset
from tests.library.samples import however_saved, pdf

ROWS = [["<|BEGIN-VISIBLE-CHAT|>", "Grüß dich"], ["1 < 2?", "Yes.\nNote: surely"]]
LINES = ["Zoë: Grüß dich", "You: 1 < 2?", "Zoë: Yes.\nNote: surely"]
LOGS = {
    "early.json": json.dumps({"data": ROWS}, indent=2, ensure_ascii=False),
    "later.json": json.dumps({"internal": ROWS, "visible": [["", "x"], ["1 &lt; 2?", "x"]]}, indent=2),
    "pygmalion.json": json.dumps({"chat": LINES}),
    "transcript.txt": "\n".join(LINES) + "\n",
}


def said(tree):
    return [(node.role, node.content) for node in tree.path()]


@however_saved
@pytest.mark.parametrize("name", LOGS)
def test_each_kind_of_log_gives_the_same_chat(name, save):
    tree = read_chat(name, save(LOGS[name]), "Ann")
    assert said(tree) == [("assistant", "Grüß dich"), ("user", "1 < 2?"), ("assistant", "Yes.\nNote: surely")]


def test_a_log_brings_its_versions_and_attachments():
    metadata = {
        "user_0": {"attachments": [{"name": "a.txt", "type": "text/plain", "content": "words"}]},
        "assistant_0": {"versions": [{"content": text} for text in "abc"], "current_version_index": 1},
    }
    log = {"internal": [["q", "b"], ["r", "s"]], "metadata": metadata}
    tree = read_chat("log.json", json.dumps(log).encode(), "Ann")
    path = tree.path()
    assert [node.content for node in path] == ["q", "b", "r", "s"]
    assert [node.content for node in tree.children[path[0].id]] == ["a", "b", "c"]
    assert path[0].attachments == (Attachment("a.txt", "words"),)


def test_a_message_that_is_only_an_attachment_is_kept():
    metadata = {"user_0": {"attachments": [{"name": "a.txt", "content": "words"}]}}
    tree = read_chat("log.json", json.dumps({"internal": [["", "b"]], "metadata": metadata}).encode(), "Ann")
    assert [node.attachments for node in tree.path()] == [(Attachment("a.txt", "words"),), ()]


def test_an_export_comes_back_whole(account):
    nodes = [
        Node(id=1, role="user", content="q 🙂", attachments=(Attachment("a.txt", "words"),)),
        Node(id=2, parent=1, role="assistant", content="old", chosen=False),
        Node(id=3, parent=1, role="assistant", content="new", details={"tokens": 3, "ending": "stop"}),
    ]
    tree = account.history.get(account.history.create("Title", Character("Zoë", "keeper"), nodes))
    back = read_chat("x.json", to_json(tree), "Ann")
    assert (back.title, back.character, back.nodes) == (tree.title, tree.character, tree.nodes)
    markdown = to_markdown(tree, "Ann", "Zoë").decode()
    assert markdown == "# Title\n\n## Ann\n\n*Attached: a.txt*\n\nq 🙂\n\n## Zoë\n\nnew\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "holds no chat"),
        ('{"name": "Zoë"}', "holds no chat"),
        ('{"internal": [["a", "b"],\n', "line 2 is not valid JSON"),
        ('{"internal": [["a"]]}', "row 1 should be a pair"),
        ('{"halfbyte": 4, "messages": []}', "newer halfbyte"),
        (
            '{"halfbyte": 1, "messages": [{"id": 1, "parent": 1, "role": "user"}]}',
            "a parent that comes before",
        ),
        ('{"a":' * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_chat_is_refused_by_name(text, complaint):
    with pytest.raises(BadFile, match=f"^log.json: .*{complaint}"):
        read_chat("log.json", text.encode(), "Ann")


WORDS = """halfbyte messages internal data chat metadata user_0 versions id parent role details tokens name
character greeting context spec temperature top_k do_sample preset presets seed mode stopping_strings"""
KEYS = st.sampled_from(WORDS.split())
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 1)
    | st.floats()
    | st.sampled_from(["", "user", "\ud83d", "a: b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4).map(lambda value: json.dumps(value).encode()) | st.binary())
def test_any_file_is_read_or_refused_with_a_message(data):
    for read in (read_card, read_preset, read_settings, lambda *file: to_json(read_chat(*file, "Ann"))):
        with contextlib.suppress(BadFile):
            read("file", data)


@however_saved
def test_a_text_attachment(save):
    assert read_attachment("a.md", save("# Grüße\n  two\n")) == Attachment("a.md", "# Grüße\n  two")


def test_a_pdf_attachment_and_those_that_cannot_be_read():
    assert read_attachment("a.pdf", pdf("Some words")).text == "Some words"
    for name, data, complaint in [
        ("scan.pdf", pdf(""), "text recognition"),
        ("cut.pdf", pdf("Some words")[:200], "not a readable PDF"),
        ("photo.jpg", b"\xff\xd8\xff\xe0", "not UTF-8"),
        ("empty.txt", b"", "holds no text"),
    ]:
        with pytest.raises(BadFile, match=f"^{name}: .*{complaint}"):
            read_attachment(name, data)


@pytest.mark.parametrize("time", [1717516576, 1717516576000, "1717516576000000", "2024-06-04T15:56:16.000Z"])
def test_times_in_any_unit(time):
    ours = {"halfbyte": 1, "messages": [{"id": 1, "role": "user", "content": "q", "created": time}]}
    theirs = {"internal": [["q", "a"]], "metadata": {"user_0": {"timestamp": time}}}
    for log in (ours, theirs):
        assert read_chat("log.json", json.dumps(log).encode(), "Ann").path()[0].created == 1717516576


def test_a_transcript_is_read_in_steps_that_grow_with_its_length():
    def steps(turns):
        text = "".join(f"You: q\nZoë: a\nNote {turn}: b\n" for turn in range(turns)).encode()
        calls, before = [], sys.getprofile()
        sys.setprofile(lambda *event: calls.append(None))
        try:
            tree = read_chat("t.txt", text, "Ann")
        finally:
            sys.setprofile(before)
        assert len(tree.nodes) == 2 * turns
        return len(calls)

    assert steps(400) < 5 * steps(100)


def test_a_small_log_that_would_fill_the_disk_is_refused():
    notes = {"versions": [{"content": "q"}] * 1000, "attachments": [{"name": "a", "content": "x" * 10**5}]}
    log = json.dumps({"internal": [["q", "a"]], "metadata": {"user_0": notes}})
    with pytest.raises(BadFile, match="row 1 has too many versions"):
        read_chat("log.json", log.encode(), "Ann")


def test_a_chat_with_too_many_messages_is_refused(monkeypatch):
    monkeypatch.setattr(chat_files, "MOST_MESSAGES", 2)
    for name, text in LOGS.items():
        with pytest.raises(BadFile, match="over 2 messages"):
            read_chat(name, text.encode(), "Ann")
