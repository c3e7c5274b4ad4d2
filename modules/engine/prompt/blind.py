"""A chat with pictures, for a model that cannot see."""

from dataclasses import replace
from itertools import pairwise

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Chat, Message

LEFT_OUT = "[image left out: this model reads only text]"
WARNING = "image content was left out: this model cannot see pictures"


def without_pictures(chat: Chat) -> Chat:
    """Each picture becomes a few words, unless one of them must be seen."""
    if not all(picture.optional for picture in chat.pictures):
        # On these first words Claude Code drops the picture. Otherwise it sends it for ever.
        raise RequestError(
            "Could not process image content: this model cannot see pictures, and reads only text. "
            "Send the message without it, or use a model that can see",
            "messages",
        )
    return replace(chat, messages=tuple(map(_told, chat.messages)))


def _told(message: Message) -> Message:
    cuts = [0, *(picture.at for picture in message.pictures), len(message.content)]
    content = LEFT_OUT.join(message.content[start:end] for start, end in pairwise(cuts))
    return replace(message, content=content, pictures=())
