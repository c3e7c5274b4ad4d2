"""Builds the engine's prompt from the messages of a chat."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from halfbyte.modules.chat.pictures import Pictures
from halfbyte.modules.chat.tree import Node
from halfbyte.modules.engine.request import MAX_PICTURES, Chat, Message, Picture
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.preferences import Preferences
from halfbyte.modules.serving.reasoning import split_reasoning

# Text averages about 4. Turns beyond this many characters a token cannot fit, so they are never tokenized.
MOST_CHARACTERS_PER_TOKEN = 16


def speakers(character: Character | None, preferences: Preferences, said: Sequence[str] = ()) -> Character:
    """The character, or the plain assistant, with the user's name and the lore of what was `said`."""
    return (character or Character(preferences.name2)).filled(preferences.name1, said)


def chat_prompt(
    path: Sequence[Node],
    character: Character | None,
    preferences: Preferences,
    context_size: int | None,
    *,
    continue_last: bool = False,
    pictures: Pictures | None = None,
) -> tuple[Chat, int]:
    """The prompt for a chat, and how many old messages it leaves out. The engine may drop more."""
    messages, picture_ids = _alternating(path, continue_last)
    speaker = speakers(character, preferences, [message.content for message in messages])
    instructions = (
        Character(speaker.name, preferences.custom_system_message).filled(speaker.user_name).context
    )
    system = "\n\n".join(part for part in (instructions, speaker.context) if part.strip())
    start = _first_that_may_fit(messages, context_size * MOST_CHARACTERS_PER_TOKEN) if context_size else 0
    shown = 0
    for index in reversed(range(start, len(messages))):
        shown += len(ids := picture_ids[index])
        if shown > MAX_PICTURES and index < len(messages) - 2:
            start = index + 1
            break
        # A chat goes on with a model that cannot see, so long as its newest message asks no such thing.
        files = (
            (Picture(pictures.get(id), optional=index < len(messages) - 1) for id in ids) if pictures else ()
        )
        messages[index] = replace(messages[index], pictures=tuple(files))
    chat = Chat(
        (*([Message("system", system)] if system else []), *messages[start:]),
        drop_old_turns=True,
        user_name=speaker.user_name,
        assistant_name=speaker.name,
        continue_last=continue_last,
        transcript=preferences.mode == "chat",
        inline_reasoning=True,
        think_tags=True,
    )
    return chat, start


def failed_at_once(reply: Node) -> bool:
    """Then the message that it answers is left out of later prompts, since it may be too long."""
    return reply.details.get("ending") == "failed" and not reply.content


def _alternating(path: Sequence[Node], continue_last: bool) -> tuple[list[Message], list[list[str]]]:
    """Messages, and the ids of their pictures. Many templates demand that the roles take turns."""
    spoken: list[tuple[str, str, list[str]]] = []  # role, text and pictures
    for node, following in itertools.zip_longest(path, path[1:]):
        if node.role == "user":
            if following and failed_at_once(following):
                continue
            texts = [each for each in node.attachments if not each.picture]
            files = [f'Attached file {each.name}:\n"""\n{each.text}\n"""' for each in texts]
            text = "\n\n".join([*files, node.content]).rstrip()
        else:
            text = node.content if continue_last and not following else split_reasoning(node.content).answer
        ids = [each.picture for each in node.attachments if each.picture]
        if text.strip() or ids:
            spoken.append((node.role, text, ids))
    runs = [(role, list(run)) for role, run in itertools.groupby(spoken, key=lambda each: each[0])]
    messages = [Message(role, "\n\n".join(text for _, text, _ in run if text)) for role, run in runs]
    return messages, [[id for _, _, ids in run for id in ids] for _, run in runs]


def _first_that_may_fit(messages: Sequence[Message], characters: int) -> int:
    """The start of a turn. The last turn stays, however long it is."""
    start = None
    for index in reversed(range(len(messages))):
        characters -= len(messages[index].content)
        if characters < 0 and start is not None:
            return start
        if messages[index].role == "user":
            start = index
    return 0
