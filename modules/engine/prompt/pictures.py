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
from halfbyte.modules.engine.pictures.sight import REFUSAL, Sight
from halfbyte.modules.engine.request import Message, Picture

Fields = dict[str, Any]  # a message, as a template reads it
ROLES_WITH_IMAGES = (("system", "user", "assistant", "tool"), ("user",))  # tried in turn
INDEX_DIGITS = 4
LEFT_OUT = "[image left out: it could not be read]"


class Placeholders:
    """For one request."""

    def __init__(self, sight: Sight) -> None:
        self.sight = sight
        self._prefix = f"8{secrets.randbelow(10**20):020}"  # digits come through any filter unchanged
        self._pattern = re.compile(rf"({self._prefix}\d{{{INDEX_DIGITS}}})")
        self._numbers: dict[bytes, str] = {}
        self._pictures: dict[str, tuple[bytes, Expansion]] = {}
        self._faults: dict[bytes, str] = {}  # of optional pictures that cannot be shown

    @property
    def warnings(self) -> list[str]:
        return [f"A picture was left out: {fault}" for fault in dict.fromkeys(self._faults.values())]

    def token_count(self, picture: Picture) -> int:
        number = self._number(picture)
        return len(self._pictures[number][1].tokens) if number else 0

    def marked(self, message: Message) -> Message:
        """With a number in the place of each picture."""
        content = message.content
        for picture in reversed(message.pictures):
            content = content[: picture.at] + (self._number(picture) or LEFT_OUT) + content[picture.at :]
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
        if len(pictures) < sum(one.data in self._numbers for each in messages for one in each.pictures):
            raise RequestError(
                "The model's chat template leaves out a message that has a picture; move the picture",
                "messages",
            )
        pieces[1::2] = [each.before + self.sight.marker + each.after for _, each in pictures]
        return "".join(pieces), pictures

    def _number(self, picture: Picture) -> str | None:
        """None for an optional picture that cannot be shown. To refuse it would end the chat for good."""
        data = picture.data
        if data not in self._numbers and not (picture.optional and data in self._faults):
            try:
                expansion = self.sight.expand(data)
            except RequestError as error:
                if not picture.optional:
                    raise
                self._faults[data] = str(error).removeprefix(f"{REFUSAL}. ")
            else:
                number = self._numbers[data] = f"{self._prefix}{len(self._numbers):0{INDEX_DIGITS}}"
                self._pictures[number] = data, expansion
        return self._numbers.get(data)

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
