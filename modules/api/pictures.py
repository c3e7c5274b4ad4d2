"""Pictures as requests carry them. The server fetches no URL and reads no path for one."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import replace

from halfbyte.loaders.pictures import PictureError, read_header
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Message, Picture

NOT_FETCHED = "This server fetches no URL and reads no path; send the picture itself, in base64"


def picture_file(text: str) -> bytes:
    """From base64, bare or in a data: URL. Raises PictureError."""
    read_header(data := _decoded(text))
    return data


def _decoded(text: str) -> bytes:
    header, is_url, encoded = text[:256].partition(",")
    if is_url and header.lower().startswith("data:"):
        encoded = text[len(header) + 1 :]
    elif set(":.\\") & set(encoded := text.strip()[:256]) or not encoded:
        raise PictureError(NOT_FETCHED)
    else:
        encoded = text
    try:
        return base64.urlsafe_b64decode(encoded + "==")  # it takes both alphabets, and line breaks
    except ValueError:
        raise PictureError("The picture is not valid base64") from None


def sent_file(text: str, param: str) -> bytes:
    """Whether it is a picture is for `sparing_tools` to check."""
    try:
        return _decoded(text)
    except PictureError as error:
        raise RequestError(str(error), param) from error


def joined(parts: Iterable[str | bytes]) -> tuple[str, tuple[Picture, ...]]:
    """Texts, with a newline between two, and the pictures among them."""
    texts, pictures, length, after_text = [], [], 0, False
    for part in parts:
        if isinstance(part, bytes):
            pictures.append(Picture(part, length))
        else:
            texts.append("\n" * after_text + part)
            length += len(texts[-1])
        after_text = isinstance(part, str)
    return "".join(texts), tuple(pictures)


def with_optional_pictures(message: Message) -> Message:
    return replace(message, pictures=tuple(replace(each, optional=True) for each in message.pictures))


def sparing_tools(messages: Sequence[Message], param: str = "messages") -> list[Message]:
    """A tool's picture ends no agent's work. Some agents pass it on as a user's message, after the result.

    Any other file that is no picture is refused.
    """
    roles = ["", *(each.role for each in messages)]
    spared = [
        with_optional_pictures(each) if each.pictures and "tool" in roles[place : place + 2] else each
        for place, each in enumerate(messages)
    ]
    try:
        for picture in (one for each in spared for one in each.pictures if not one.optional):
            read_header(picture.data)
    except PictureError as error:
        raise RequestError(str(error), param) from error
    return spared
