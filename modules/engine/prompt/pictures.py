"""Carries a chat's pictures through its template.

Each becomes a number in its message's text, which any rearranging of the history keeps. The template gets
an image part in its place if it writes the model's marker for one, and otherwise the marker as text.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.pictures.placed import Expansion
from halfbyte.modules.engine.pictures.sight import Sight
from halfbyte.modules.engine.request import Message

Fields = dict[str, Any]  # a message, as a template reads it
ROLES_WITH_IMAGES = (("system", "user", "assistant", "tool"), ("user",))  # tried in turn
INDEX_DIGITS = 4


class Placeholders:
    """For one request."""

    def __init__(self, sight: Sight) -> None:
        self.sight = sight
        self._prefix = f"8{secrets.randbelow(10**20):020}"  # digits come through any filter unchanged
        self._pattern = re.compile(rf"({self._prefix}\d{{{INDEX_DIGITS}}})")
        self._numbers: dict[bytes, str] = {}
        self._pictures: dict[str, tuple[bytes, Expansion]] = {}

    def expansion(self, data: bytes) -> Expansion:
        return self._pictures[self._number(data)][1]

    def marked(self, message: Message) -> Message:
        """With a number in the place of each picture."""
        content = message.content
        for picture in reversed(message.pictures):
            content = content[: picture.at] + self._number(picture.data) + content[picture.at :]
        return replace(message, content=content, pictures=()) if message.pictures else message

    def render(self, render: Callable[[list[Fields]], str], messages: list[Fields]) -> str:
        """What a template makes of marked messages, with a picture's number where its marker would be."""
        for roles in ROLES_WITH_IMAGES:
            numbers: list[str] = []
            with contextlib.suppress(HalfbyteError):
                text = render([self._fields(each, roles, numbers) for each in messages])
                first, *pieces = text.split(self.sight.marker)
                if len(pieces) == len(numbers):
                    return first + "".join(map("".join, zip(numbers, pieces, strict=True)))
        return render([self._fields(each, (), []) for each in messages])

    def spelled(self, text: str) -> str:
        """With what the model expects around each number, where no template writes that."""
        return self._pattern.sub(
            lambda found: self.sight.text_form.replace(self.sight.marker, found[0]), text
        )

    def resolve(self, text: str, messages: Sequence[Message]) -> tuple[str, list[tuple[bytes, Expansion]]]:
        """The laid-out text with markers, and the pictures that they stand for."""
        pieces = self._pattern.split(text)
        pictures = [self._pictures[number] for number in pieces[1::2]]
        if len(pictures) < sum(len(each.pictures) for each in messages):
            raise RequestError(
                "The model's chat template leaves out a message that has a picture; move the picture",
                "messages",
            )
        pieces[1::2] = [each.before + self.sight.marker + each.after for _, each in pictures]
        return "".join(pieces), pictures

    def _number(self, data: bytes) -> str:
        if data not in self._numbers:
            number = f"{self._prefix}{len(self._numbers):0{INDEX_DIGITS}}"
            self._pictures[number] = data, self.sight.expand(data)
            self._numbers[data] = number
        return self._numbers[data]

    def _fields(self, message: Fields, roles: Sequence[str], numbers: list[str]) -> Fields:
        """With image parts if it has one of `roles`. Their numbers are added to `numbers`."""
        content = message["content"]
        [part] = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        pieces = self._pattern.split(part["text"])
        if len(pieces) == 1:
            return message
        if message["role"] not in roles:
            text = self.spelled(part["text"])
            return message | {"content": [part | {"text": text}] if isinstance(content, list) else text}
        numbers += pieces[1::2]
        parts = [
            {"type": "image"} if index % 2 else part | {"text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}
