"""Finds where a later prompt is likely to part from a chat's: there a model's state is worth a snapshot."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from halfbyte.modules.engine.cache.state import ENDING_TOKENS
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt.pictures import Placeholders
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.prompt.templates import lay_out
from halfbyte.modules.engine.request import Chat, Message

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

SLACK_TOKENS = 2  # a part of a text is tokenized a little differently at its cut


def chat_breaks(
    chat: Chat, prompt: Prompt, tokenizer: "Tokenizer", placeholders: Placeholders | None = None
) -> list[int]:
    """Token positions, in no order, which are found by laying out the chats that may follow.

    Those have another first message, last message or user's last, or one more turn of the user. For that
    turn templates rewrite earlier ones: they drop thoughts, or move the tools to the newest message.
    """
    text, messages = prompt.text or "", _kept(chat.messages, prompt.dropped_messages)
    roles, whole = [message.role for message in messages], replace(chat, continue_last=False)
    pictures = prompt.pictures.placed if prompt.pictures else ()
    added = [len(each.expansion.tokens) - 1 for each in pictures]  # to the marker that the text has

    def parting(*later: Message) -> int | None:
        try:
            other = lay_out(whole, later, tokenizer, placeholders)
        except RequestError:  # the template takes no such chat, so none will come
            return None
        offset = _shared_length(text, other.dialect.literal.show(other.text))
        shown = text.count(placeholders.sight.marker, 0, offset) if placeholders else 0
        if offset < len(text) // 2:  # it tokenizes the shorter side
            return len(tokenizer.encode(text[:offset], add_bos=False)) + sum(added[:shown]) - SLACK_TOKENS
        rest = len(tokenizer.encode(text[offset:], add_bos=False)) + sum(added[shown:])
        return len(prompt.tokens) - rest - SLACK_TOKENS

    first = next((index for index, role in enumerate(roles) if role != "system"), 0)
    asked = max((index for index, role in enumerate(roles) if role == "user"), default=first)
    breaks = {parting(*messages[:at], _edited(messages[at])) for at in {first, asked, len(messages) - 1}}
    reply = [Message("assistant", "Yes.")] * (roles[-1] != "assistant")
    rewritten = parting(*messages, *reply, Message("user", "And?"))
    if rewritten and rewritten < len(prompt.tokens) - ENDING_TOKENS:  # the ending has a snapshot anyway
        breaks.add(rewritten)
    if pictures:  # for another question about them
        breaks.add(pictures[-1].end)
    return [position for position in breaks if position is not None]


def _kept(messages: Sequence[Message], dropped: int) -> list[Message]:
    """Without the oldest so many, of which none is a system message."""
    gone = set([index for index, message in enumerate(messages) if message.role != "system"][:dropped])
    return [message for index, message in enumerate(messages) if index not in gone]


def _edited(message: Message) -> Message:
    return replace(message, content="1" if message.content.lstrip().startswith("0") else "0", pictures=())


def _shared_length(text: str, other: str) -> int:
    return bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))
