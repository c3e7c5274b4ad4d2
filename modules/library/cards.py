"""A character, and the files that describe one: YAML, Pygmalion JSON, and Tavern cards as JSON or PNG."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from halfbyte.modules.library.documents import (
    VERSION_KEY,
    Document,
    naming_file,
    one_line,
    parse,
    text_field,
    text_list,
)
from halfbyte.modules.library.lorebook import Lorebook, lorebook_from
from halfbyte.modules.library.png import PNG_SIGNATURE, embedded_card
from halfbyte.modules.library.text import decode

CARD_VERSION = 2  # which added the lorebook and the alternate greetings


@dataclass(frozen=True, slots=True)
class Character:
    name: str
    context: str = ""  # goes in the system prompt
    greeting: str = ""
    user_name: str = ""  # what it calls the user, in place of the user's own setting
    alternate_greetings: tuple[str, ...] = ()
    lorebook: Lorebook = field(default_factory=Lorebook)

    @property
    def greetings(self) -> list[str]:
        return [text for text in (self.greeting, *self.alternate_greetings) if text]

    def filled(self, user_name: str, messages: Sequence[str] = ()) -> "Character":
        """With the lore that these messages call for in its context, and names in place of placeholders."""
        user = self.user_name or user_name

        def fill(text: str) -> str:
            pattern = r"(\{\{user\}\}|<USER>)|\{\{char\}\}|<BOT>"
            return re.sub(pattern, lambda found: user if found[1] else self.name, text, flags=re.IGNORECASE)

        return replace(
            self,
            context=fill(self.lorebook.around(self.context, messages)),
            greeting=fill(self.greeting),
            user_name=user,
            alternate_greetings=tuple(map(fill, self.alternate_greetings)),
            lorebook=Lorebook(),
        )

    def document(self) -> Document:
        """The fields in text-generation-webui's words, so that it reads our files too, or else Tavern's."""
        fields = {
            VERSION_KEY: (self.alternate_greetings or self.lorebook.entries) and CARD_VERSION,
            "name": self.name,
            "greeting": self.greeting,
            "context": self.context,
            "your_name": self.user_name,
            "alternate_greetings": list(self.alternate_greetings),
            "character_book": self.lorebook.entries and self.lorebook.document(),
        }
        return {key: value for key, value in fields.items() if value}


def read_card(file_name: str, data: bytes) -> Character:
    with naming_file(file_name):
        text = decode(embedded_card(data) if data.startswith(PNG_SIGNATURE) else data)
        return character_from(parse(text, CARD_VERSION))


def stored_character(fields: Document) -> Character:
    """The copy that a chat or its export holds, which may be no more than a name."""
    return character_from({VERSION_KEY: CARD_VERSION, **fields})


def character_from(document: Document) -> Character:
    card = document["data"] if isinstance(document.get("data"), dict) else document
    name = one_line(text_field(card, "name", "char_name", "bot"))
    greeting = text_field(card, "greeting", "first_mes", "char_greeting")
    # A package.json has a name and a description too.
    card_keys = {VERSION_KEY, "context", "greeting", "first_mes", "personality", "char_name"}
    if not name or not (card.keys() & card_keys or text_field(document, "spec").startswith("chara_card")):
        raise ValueError("it is not a character card, which has a name, and a greeting or a context")
    lorebook = lorebook_from(card.get("character_book"))
    return Character(
        name,
        _assembled_context(card, name),
        greeting.strip(),
        text_field(card, "your_name", "user", "user_name").strip(),
        text_list(card, "alternate_greetings"),
        lorebook if lorebook.entries else Lorebook(),
    )


def _assembled_context(card: Document, name: str) -> str:
    """Some files have the parts and a context too, which may hold them already."""
    context = text_field(card, "context").strip()
    parts = [
        ("", text_field(card, "system_prompt").replace("{{original}}", "")),
        (f"{name}'s Persona: ", text_field(card, "description", "char_persona")),
        ("Personality: ", text_field(card, "personality")),
        ("Scenario: ", text_field(card, "scenario", "world_scenario")),
        ("", text_field(card, "mes_example", "example_dialogue")),
        ("", text_field(card, "post_history_instructions").replace("{{original}}", "")),
    ]
    missing = [label + text.strip() for label, text in parts if text.strip() not in context]
    return "\n".join([context, *missing]).strip()
