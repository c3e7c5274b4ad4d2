"""Exports chats as JSON and Markdown, and imports our JSON and text-generation-webui's logs."""

import base64
import binascii
import contextlib
import dataclasses
import heapq
import html
import json
import re
from collections import Counter
from datetime import datetime
from pathlib import PurePath
from typing import Any

from halfbyte.loaders.pictures import PictureError
from halfbyte.modules.chat.pictures import Pictures
from halfbyte.modules.chat.tree import ROOT, Attachment, Node, Tree
from halfbyte.modules.library.cards import stored_character
from halfbyte.modules.library.documents import (
    FIRST_VERSION,
    VERSION_KEY,
    Document,
    boolean_field,
    naming_file,
    number_field,
    parse,
    text_field,
)
from halfbyte.modules.library.text import decode

PICTURES_VERSION = 3  # of an export that holds any
MOST_PICTURES = 1000  # of an import
MOST_MESSAGES = 100_000  # of an import; others wait to write while it is stored
MOST_COPIED = 50_000_000  # characters, since each version of a message is stored with its attachments
LATEST_SECONDS = 1e11  # a later time is in milliseconds, or finer
GREETING_MARK = "<|BEGIN-VISIBLE-CHAT|>"
SPEAKER = re.compile(r"^([^\s:][^:\n]{0,39}):(?:[ \t]|$)", re.MULTILINE)
# What a reply's details may hold, with a value of each type.
DETAILS: Document = {
    **dict.fromkeys(("model", "ending", "error"), ""),
    **dict.fromkeys(("tokens", "context_tokens", "dropped_messages", "seed", "continued_from"), 0),
    **dict.fromkeys(("tokens_per_second", "first_token_ms"), 0.0),
}


def to_json(tree: Tree, pictures: Pictures | None = None) -> bytes:
    """Every version of every message, and each of their pictures once."""
    character = dict(tree.character.document()) if tree.character else {}
    nodes = tree.nodes.values()
    document = {
        VERSION_KEY: character.pop(VERSION_KEY, FIRST_VERSION),
        "title": tree.title,
        "character": character or None,
        "messages": [
            dataclasses.asdict(node) | {"attachments": [each.document() for each in node.attachments]}
            for node in nodes
        ],
    }
    if pictures and (
        ids := dict.fromkeys(each.picture for node in nodes for each in node.attachments if each.picture)
    ):
        files = {id: base64.b64encode(pictures.get(id)).decode() for id in ids}
        document |= {VERSION_KEY: PICTURES_VERSION, "pictures": files}
    return json.dumps(document, ensure_ascii=False, indent=1).encode()


def to_markdown(tree: Tree, user_name: str, assistant_name: str) -> bytes:
    """The conversation as it is shown."""
    parts = [f"# {tree.title}"]
    for node in tree.path():
        parts.append(f"## {user_name if node.role == 'user' else assistant_name}")
        parts += [f"*Attached: {each.name}*" for each in node.attachments]
        parts.append(node.content)
    return "\n\n".join(parts).encode() + b"\n"


def read_chat(file_name: str, data: bytes, user_name: str, pictures: Pictures | None = None) -> Tree:
    """The chat in an imported file. `user_name` helps to tell the speakers of a plain transcript apart."""
    with naming_file(file_name):
        text = decode(data)
        is_json = text.lstrip().startswith(("{", "[")) or file_name.lower().endswith(".json")
        document = parse(text, PICTURES_VERSION) if is_json else {}
        if VERSION_KEY in document:
            nodes = _our_nodes(
                _list(document, "messages", dict), _restored(_map(document, "pictures"), pictures)
            )
        elif "internal" in document or "data" in document:
            nodes = _log_nodes(document)
        elif "chat" in document:
            nodes = _spoken_nodes(_list(document, "chat", str), user_name)
        else:
            nodes = [] if is_json else _spoken_nodes(_speeches(text, user_name), user_name)
        if not nodes:
            raise ValueError("it holds no chat; choose an exported chat or a text-generation-webui log")
        _require_few(len(nodes))
        opening = next((node.content for node in nodes if node.role == "user"), "")
        title = text_field(document, "title") or opening or PurePath(file_name).stem
        card = _map(document, "character")
        return Tree("", title, stored_character(card) if card else None, nodes)


def _restored(files: Document, pictures: Pictures | None) -> dict[str, str]:
    """Stores an export's pictures, and gives the id here of each."""
    if len(files) > MOST_PICTURES:
        raise ValueError(f"it has over {MOST_PICTURES:,} pictures; split it")
    try:
        return (
            {id: pictures.restore(base64.b64decode(text_field(files, id))) for id in files}
            if pictures
            else {}
        )
    except (PictureError, binascii.Error) as error:
        raise ValueError(f"one of its pictures cannot be read ({error})") from error


def _our_nodes(messages: list[Document], picture_ids: dict[str, str]) -> list[Node]:
    nodes: dict[int, Node] = {}
    for message in messages:
        details = _map(message, "details")
        node = Node(
            id=int(number_field(message, "id", 0)),
            parent=int(number_field(message, "parent", 0)),
            role=text_field(message, "role"),
            content=text_field(message, "content"),
            chosen=boolean_field(message, "chosen", True),
            created=_time(text_field(message, "created")),
            attachments=_attachments(message, picture_ids),
            details={
                key: text_field(details, key)
                if isinstance(sample, str)
                else number_field(details, key, sample)
                for key, sample in DETAILS.items()
                if key in details
            },
        )
        if node.role not in ("user", "assistant"):
            raise ValueError(f"message {node.id} has the role {node.role!r}, not user or assistant")
        if node.id == ROOT or node.id in nodes or (node.parent != ROOT and node.parent not in nodes):
            raise ValueError(f"message {node.id} needs an id of its own, and a parent that comes before it")
        nodes[node.id] = node
    return list(nodes.values())


def _log_nodes(document: Document) -> list[Node]:
    nodes: list[Node] = []
    parent, metadata, copied = ROOT, _map(document, "metadata"), 0
    for index, row in enumerate(_list(document, "internal" if "internal" in document else "data", list)):
        if len(row) < 2:
            raise ValueError(f"row {index + 1} should be a pair: the user's text and the reply")
        for role, cell in zip(("user", "assistant"), row, strict=False):
            content = text_field({f"row {index + 1}": cell}, f"row {index + 1}")
            notes = _map(metadata, f"{role}_{index}")
            files = _attachments(notes, {})
            if content == GREETING_MARK or not (content or files):
                continue
            versions = [
                text_field(version, "content") or html.unescape(text_field(version, "visible_content"))
                for version in _list(notes, "versions", dict)
            ]
            if content not in versions:
                versions.append(content)
            copied += (len(versions) - 1) * sum(len(repr(file)) for file in files)
            if copied > MOST_COPIED:
                raise ValueError(f"row {index + 1} has too many versions for the size of its attachments")
            created = _time(text_field(notes, "timestamp"))
            shared = Node(role=role, content="", parent=parent, created=created, attachments=files)
            first, chosen = len(nodes) + 1, versions.index(content)
            nodes += [
                dataclasses.replace(shared, id=first + at, content=text, chosen=at == chosen)
                for at, text in enumerate(versions)
            ]
            parent = first + chosen
    return nodes


def _speeches(text: str, user_name: str) -> list[str]:
    """Cuts a transcript where one of its first two speakers begins a line; "Note:" later on is no speaker."""
    text = text.rpartition("<START>")[2]
    counts = Counter(label[1] for label in SPEAKER.finditer(text))
    names = heapq.nsmallest(2, counts, key=lambda name: (name not in ("You", user_name), -counts[name]))
    _require_few(sum(counts[name] for name in names))
    starts = [label.start() for label in SPEAKER.finditer(text) if label[1] in names]
    if len(names) < 2:
        return []
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]


def _spoken_nodes(speeches: list[str], user_name: str) -> list[Node]:
    said = [text_field({"chat": speech}, "chat").partition(":") for speech in speeches]
    if not all(colon for _, colon, _ in said):
        raise ValueError("each entry of chat should be `Name: text`")
    names = [name for name, _, _ in said]
    user = next((name for name in ("You", user_name, "User", *names) if name in names), "")
    return [
        Node(id=id, parent=id - 1, role="user" if name == user else "assistant", content=text.strip())
        for id, (name, _, text) in enumerate(said, 1)
    ]


def _attachments(message: Document, picture_ids: dict[str, str]) -> tuple[Attachment, ...]:
    found = []
    for file in _list(message, "attachments", dict):
        name, picture = text_field(file, "name"), text_field(file, "picture")
        if picture and picture not in picture_ids:
            raise ValueError(f"it lacks the picture of {name!r}")
        found.append(Attachment(name, text_field(file, "text", "content"), picture_ids.get(picture, "")))
    return tuple(each for each in found if each.text or each.picture)


def _time(text: str) -> float:
    """From Unix time in seconds or a finer unit, ISO 8601, or text-generation-webui's spelling; else 0."""
    with contextlib.suppress(ValueError):
        seconds = number_field({"time": text}, "time", 0.0)
        while seconds > LATEST_SECONDS:
            seconds /= 1000
        return max(0.0, seconds)
    for read in (datetime.fromisoformat, lambda text: datetime.strptime(text, "%b %d, %Y %H:%M")):
        with contextlib.suppress(ValueError, OverflowError):
            return read(text).timestamp() if text else 0.0
    return 0.0


def _require_few(messages: int) -> None:
    if messages > MOST_MESSAGES:
        raise ValueError(f"it has over {MOST_MESSAGES:,} messages; split it")


def _list(document: Document, key: str, kind: type) -> list[Any]:
    items = document.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        expected = {"dict": "objects", "list": "[user, reply] pairs", "str": "strings"}[kind.__name__]
        raise ValueError(f"{key} should be a list of {expected}")
    _require_few(len(items))
    return items


def _map(document: Document, key: str) -> Document:
    value = document.get(key) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{key} should be an object")
    return value
