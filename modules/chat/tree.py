"""A chat as a tree of messages. Those with one parent are versions, of which at most one is chosen."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.errors import NotFound

ROOT = 0  # the parent of a chat's first message


@dataclass(frozen=True, slots=True)
class Attachment:
    name: str
    text: str
    picture: str = ""  # the id of a stored one, in place of a text

    def document(self) -> dict[str, str]:
        return {"name": self.name, "text": self.text} | ({"picture": self.picture} if self.picture else {})


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """One version of one message."""

    role: str  # "user" or "assistant"
    content: str
    id: int = 0  # greater than its parent's
    parent: int = ROOT
    chosen: bool = True
    created: float = 0.0
    attachments: tuple[Attachment, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)  # how a reply was made: see replies.py


class Tree:
    def __init__(self, id: str, title: str, character: Character | None, nodes: Iterable[Node]) -> None:
        self.id = id
        self.title = title
        self.character = character  # as it was when the chat began
        self.nodes = {node.id: node for node in nodes}
        self.children: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            self.children[node.parent].append(node)

    def path(self) -> list[Node]:
        """The conversation as it is shown: the chosen version at each step."""
        path, parent = [], ROOT
        while node := next((child for child in self.children[parent] if child.chosen), None):
            path.append(node)
            parent = node.id
        return path

    def node(self, id: int) -> Node:
        if id not in self.nodes:
            raise NotFound("That message is no longer in this chat; reload the page")
        return self.nodes[id]

    def up_to(self, id: int) -> list[Node]:
        """The message and those that lead to it."""
        path = []
        while id != ROOT:
            path.append(self.node(id))
            id = path[-1].parent
        return path[::-1]
