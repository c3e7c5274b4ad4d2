"""Finds where a later prompt is likely to part from a chat's: there a model's state is worth a snapshot."""

from typing import TYPE_CHECKING

from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.request import Chat

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

SLACK_TOKENS = 2  # a part of a text is tokenized a little differently at its cut


def chat_breaks(chat: Chat, prompt: Prompt, tokenizer: "Tokenizer") -> list[int]:
    """Token positions, in no order. A message that the template has rewritten gives none.

    They are the end of the system text, the starts of the last message and of the user's last, and the end
    of that if others follow it, since templates drop the thinking from there on once the user speaks again.
    """
    text, contents = prompt.text or "", [message.content.strip() for message in chat.messages]
    roles = [message.role for message in chat.messages]
    offsets = {text.rfind(contents[-1]) if contents[-1] else -1}
    if "user" in roles[:-1] and roles[-1] != "user":
        content = contents[len(roles) - 1 - roles[::-1].index("user")]
        if content and (start := text.rfind(content)) >= 0:
            offsets |= {start, start + len(content)}
    first = next((index for index, role in enumerate(roles) if role != "system"), 0)
    system_end = 0
    if first and (start := text.find(contents[first - 1])) >= 0:
        system_end = start + len(contents[first - 1])
    # Tools may lie between the system text and the first message, unless that has been dropped.
    opening = -1 if prompt.dropped_messages else text.find(contents[first], system_end)
    offsets.add(max(system_end, opening))

    def position(offset: int) -> int:
        """It tokenizes the shorter side."""
        if offset < len(text) // 2:
            return len(tokenizer.encode(text[:offset], add_bos=False))
        return len(prompt.tokens) - len(tokenizer.encode(text[offset:], add_bos=False))

    return [min(position(offset), len(prompt.tokens)) - SLACK_TOKENS for offset in offsets if offset >= 0]
