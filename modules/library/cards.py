"""A character, and the files that describe one: YAML, Pygmalion JSON, and Tavern cards as JSON or PNG."""

import base64
import binascii
import io
import re
from dataclasses import dataclass, replace

from halfbyte.modules.library.documents import VERSION_KEY, Document, naming_file, one_line, parse, text_field
from halfbyte.modules.library.text import decode

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PICTURE_PIXELS = 256


@dataclass(frozen=True, slots=True)
class Character:
    name: str
    context: str = ""  # goes in the system prompt
    greeting: str = ""
    user_name: str = ""  # what it calls the user, in place of the user's own setting

    def filled(self, user_name: str) -> "Character":
        """With the two names in place of their placeholders."""
        user = self.user_name or user_name

        def fill(text: str) -> str:
            pattern = r"(\{\{user\}\}|<USER>)|\{\{char\}\}|<BOT>"
            return re.sub(pattern, lambda found: user if found[1] else self.name, text, flags=re.IGNORECASE)

        return replace(self, context=fill(self.context), greeting=fill(self.greeting), user_name=user)

    def document(self) -> Document:
        """The character's fields in text-generation-webui's words, so that it reads our files too."""
        fields = {"name": self.name, "greeting": self.greeting, "context": self.context}
        return {key: value for key, value in (fields | {"your_name": self.user_name}).items() if value}


def read_card(file_name: str, data: bytes) -> Character:
    with naming_file(file_name):
        return character_from(parse(decode(_png_card(data) if data.startswith(PNG_SIGNATURE) else data)))


def character_from(document: Document) -> Character:
    card = document["data"] if isinstance(document.get("data"), dict) else document
    name = one_line(text_field(card, "name", "char_name", "bot"))
    greeting = text_field(card, "greeting", "first_mes", "char_greeting")
    context = text_field(card, "context") or _assembled_context(card, name)
    # A package.json has a name and a description too.
    card_keys = {VERSION_KEY, "context", "greeting", "first_mes", "personality", "char_name"}
    if not name or not (card.keys() & card_keys or text_field(document, "spec").startswith("chara_card")):
        raise ValueError("it is not a character card, which has a name, and a greeting or a context")
    return Character(name, context.strip(), greeting.strip(), text_field(card, "your_name", "user").strip())


def thumbnail(file_name: str, data: bytes) -> bytes:
    """A small PNG of the pixels alone."""
    from PIL import Image

    with naming_file(file_name):
        try:
            with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
                image.thumbnail((PICTURE_PIXELS, PICTURE_PIXELS))
                image.convert("RGBA").save(small := io.BytesIO(), "PNG")
        except (OSError, SyntaxError, Image.DecompressionBombError):
            raise ValueError("its picture is damaged or too large; download the card again") from None
    return small.getvalue()


def _assembled_context(card: Document, name: str) -> str:
    parts = [
        ("", text_field(card, "system_prompt").replace("{{original}}", "")),
        (f"{name}'s Persona: ", text_field(card, "description", "char_persona")),
        ("Personality: ", text_field(card, "personality")),
        ("Scenario: ", text_field(card, "scenario", "world_scenario")),
        ("", text_field(card, "mes_example", "example_dialogue")),
        ("", text_field(card, "post_history_instructions").replace("{{original}}", "")),
    ]
    return "\n".join(label + text.strip() for label, text in parts if text.strip())


def _png_card(data: bytes) -> bytes:
    """Walks the chunks (length, type, body, checksum) to the end, where SillyTavern puts the card."""
    texts, offset = {}, len(PNG_SIGNATURE)
    while offset + 8 <= len(data):
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        if data[offset + 4 : offset + 8] == b"tEXt":
            keyword, _, text = data[offset + 8 : end].partition(b"\0")
            texts[keyword.lower()] = text
        offset = end + 4
    encoded = texts.get(b"ccv3") or texts.get(b"chara")
    if not encoded:
        raise ValueError("this picture holds no character card; use the original file, since sites strip it")
    try:
        return base64.b64decode(encoded + b"==")
    except binascii.Error:
        raise ValueError("the card inside this picture is damaged; download it again") from None
