"""All that a card holds: where a PNG keeps it, its examples, its other greetings and its lorebook."""

import io
import json

import pytest
import yaml
from PIL import Image

from halfbyte.modules.api.openai.bodies import ChatBody
from halfbyte.modules.library import png
from halfbyte.modules.library.cards import Character, character_from, read_card
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.documents import to_yaml
from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.lorebook import lorebook_from
from tests.library.samples import BOOK, FULL_CARD, TAVERN, TEXT_CHUNKS, card_png, however_saved


@pytest.mark.parametrize("kind", TEXT_CHUNKS)
def test_a_card_in_any_text_chunk(tmp_path, kind):
    with Image.open(io.BytesIO(card_png(kind, chara=TAVERN))) as picture:
        assert "chara" in picture.text  # so the sample is one that Pillow reads
    characters = Characters(tmp_path)
    name = characters.add_file("a.png", card_png(kind, chara=TAVERN | {"creator_notes": "x" * 2**21}))
    assert characters.get(name) == character_from(TAVERN)
    assert characters.picture(name)


@pytest.mark.parametrize("name", ["Zoë", "Zoë!", "Zoë!!"])
def test_base64_in_lines_and_without_padding_in_a_file_with_more_after_its_end(monkeypatch, name):
    monkeypatch.setitem(TEXT_CHUNKS, "tEXt", lambda text: text[:40] + b"\r\n" + text[40:].rstrip(b"="))
    assert read_card("a.png", card_png(chara=TAVERN | {"name": name}) + b"more").name == name


def test_a_compressed_card_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(png, "LARGEST_CARD", 100)
    with pytest.raises(BadFile, match="card inside this picture is over"):
        read_card("a.png", card_png("zTXt", chara=TAVERN))


@pytest.mark.parametrize("context", ["Dry.", "Dry.\nYou: Hi"])
def test_example_dialogue_joins_a_context_once(context):
    data = yaml.safe_dump({"name": "Zoë", "context": context, "example_dialogue": "You: Hi\n"}).encode()
    assert read_card("a.yaml", data).context == "Dry.\nYou: Hi"


@however_saved
def test_greetings_and_lore_are_kept_and_exported(tmp_path, save):
    name = Characters(tmp_path).add_file("a.json", save(json.dumps(FULL_CARD, indent=1)))
    stored = Characters(tmp_path).get(name)
    assert stored.greetings == ["Come in, {{user}}.", "Go away, {{user}}.", "Who is it?"]
    assert [entry.content for entry in stored.lorebook.entries] == [
        each["content"] for each in BOOK["entries"]
    ]
    assert read_card("export.yaml", to_yaml(stored.document())) == stored == character_from(FULL_CARD)


def test_a_file_has_the_oldest_version_that_reads_all_of_it():
    files = (to_yaml(each.document()) for each in (Character("Ada"), character_from(FULL_CARD)))
    assert [yaml.safe_load(file)["halfbyte"] for file in files] == [1, 2]


@pytest.mark.parametrize(
    ("messages", "notes"),
    [
        ([], []),
        (["a LAMP"], ["{{char}} lit the lamp."]),
        (["a lamp", "its oil"], ["Oil is low.", "{{char}} lit the lamp."]),
        (["a lamp", "long", "ago"], []),
    ],
)
def test_lore_comes_with_its_keys(messages, notes):
    assert lorebook_from(BOOK).around("Context", messages).split("\n") == ["It is 1890.", "Context", *notes]


def test_lore_may_call_for_more_within_its_budget():
    entries = {
        "0": {"key": "Ship, boat", "content": "a mast", "case_sensitive": True, "priority": 1},
        "1": {"key": ["mast"], "content": "a sail"},
    }

    def lore(said, **options):
        return lorebook_from({"entries": entries, **options}).around("", [said])

    assert [lore("ship"), lore("boat")] == ["", "a mast"]
    assert lore("Ship", recursive_scanning=True) == "a mast\na sail"
    assert lore("Ship", recursive_scanning=True, token_budget=2) == "a mast"


def test_the_api_uses_a_characters_lore():
    chat = ChatBody(messages=[{"role": "user", "content": "light"}]).chat(character_from(FULL_CARD))
    assert chat.messages[0].content.endswith("Zoë lit the lamp.")
