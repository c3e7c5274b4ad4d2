import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from halfbyte.modules.library.cards import Character, read_card
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.documents import to_yaml
from halfbyte.modules.library.errors import ActionError, BadFile
from tests.library.samples import TAVERN, card_png, however_saved

ZOE = Character(
    "Zoë",
    "Zoë's Persona: {{char}} keeps a lighthouse.\nPersonality: dry\nScenario: A storm; <USER> knocks.",
    "Come in, {{user}}.",
)
V2 = {"spec": "chara_card_v2", "name": "stale", "data": TAVERN}
PYGMALION = {"char_name": "Zoë", "char_persona": "Dry.", "world_scenario": "Storm.", "char_greeting": "Hi"}


@however_saved
@pytest.mark.parametrize(
    ("text", "character"),
    [
        (json.dumps(TAVERN, indent=1, ensure_ascii=False), ZOE),
        (json.dumps(V2), ZOE),
        (json.dumps(PYGMALION), Character("Zoë", "Zoë's Persona: Dry.\nScenario: Storm.", "Hi")),
        (
            "bot: No\nuser: 007\ngreeting:\ncontext: |-\n  Grüße\n  two\n",
            Character("No", "Grüße\ntwo", "", "007"),
        ),
        (f"```json\n// a card\n{json.dumps(TAVERN)}\n```\n", ZOE),
        ('name:\xa0"Zoë\\0"\ngreeting:\xa0Hi', Character("Zoë", "", "Hi")),
    ],
    ids=["v1", "v2", "pygmalion", "yaml", "pasted json", "pasted yaml"],
)
def test_each_kind_of_card(text, character, save):
    assert read_card("card", save(text)) == character


def test_a_png_card_prefers_version_3_and_keeps_a_small_picture(tmp_path):
    characters = Characters(tmp_path)
    data = card_png(chara=TAVERN | {"name": "Old"}, ccv3={"spec": "chara_card_v3", "data": TAVERN})
    assert characters.get(characters.add_file("card.png", data)) == ZOE
    assert Image.open(characters.picture("Zoë")).size == (171, 256)


def test_placeholders_are_filled_once_and_names_stay_text():
    filled = Character(r"\1 {{user}}", "{{Char}}/<BOT>", "{{user}}/<USER>").filled("{{char}}")
    assert (filled.context, filled.greeting) == (r"\1 {{user}}/\1 {{user}}", "{{char}}/{{char}}")


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a character card"),
        (b'{"name": "left-pad", "description": "a package"}', "not a character card"),
        (b"[1, 2]", "should be a JSON object"),
        (card_png(), "holds no character card"),
        (card_png(chara=TAVERN)[:-40], "picture is damaged"),
        (b"name: !!python/object/apply:os.getpid []", "line 1 is not valid YAML"),
        ("name: Zoë\ncontext: x".encode("cp1252"), "not UTF-8"),
    ],
    ids=range(7),
)
def test_what_is_no_card_is_refused(tmp_path, data, complaint):
    with pytest.raises(BadFile, match=f"^some.file: .*{complaint}"):
        Characters(tmp_path).add_file("some.file", data)
    assert list(tmp_path.iterdir()) == []


def test_any_name_is_kept_and_its_file_stays_in_the_folder(tmp_path):
    names = ['A/B: "C"?', 'A\\B: "C"*', "../../up", "..", "CON", "zoë", "ZOË", "v1.2", "v1.3", "長" * 200]
    for name in names:
        Characters(tmp_path).save(Character(name, f"I am {name}"))
    for name in names:
        assert Characters(tmp_path).get(name) == Character(name, f"I am {name}")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {tmp_path / "characters"}
    assert len({path.name.casefold() for path in files}) == len(names)
    assert not any(set(path.name) & set('<>:"\\|?*') for path in files)


def test_nothing_is_overwritten_by_an_import_a_rename_or_a_new_character(tmp_path):
    characters, newer = Characters(tmp_path), tmp_path / "characters" / "Ada.yaml"
    card = json.dumps(TAVERN).encode()
    assert [characters.add_file("a", card), characters.add_file("b", card)] == ["Zoë", "Zoë"]
    assert characters.add_file("c", json.dumps(TAVERN | {"first_mes": "Go."}).encode()) == "Zoë (2)"
    with pytest.raises(ActionError, match="already a character"):
        characters.save(Character("Zoë"), replacing="Zoë (2)")

    newer.write_text("halfbyte: 3\nname: Ada")
    characters.save(Character("Ada", "new"))
    characters.save(Character("Bea", "renamed"), replacing="Zoë (2)")
    assert characters.names() == ["Ada", "Bea", "Zoë"]
    assert newer.read_text() == "halfbyte: 3\nname: Ada"

    characters.delete("Bea")
    assert characters.names() == ["Ada", "Zoë"]
    assert len(list(tmp_path.glob("characters/deleted/*/*.yaml"))) == 1


def test_importing_a_character_again_leaves_its_files_as_they_are(tmp_path):
    characters, card = Characters(tmp_path), card_png(chara=TAVERN)
    characters.save(Character("Zoë", "another"))
    assert characters.add_file("a.json", json.dumps(TAVERN).encode()) == "Zoë (2)"
    assert characters.add_file("a.png", card) == "Zoë (2)"
    picture = characters.picture("Zoë (2)")
    document = picture.with_suffix(".yaml")
    mine = {picture: b"a portrait", document: document.read_bytes() + b"# a note\n"}
    for path, data in mine.items():
        path.write_bytes(data)
    assert characters.add_file("a.png", card) == "Zoë (2)"
    assert {path: path.read_bytes() for path in mine} == mine


def test_two_files_with_one_name_are_two_characters(tmp_path):
    (tmp_path / "characters").mkdir()
    for stem in "ab":
        (tmp_path / f"characters/{stem}.yaml").write_text(f"name: Ada\ncontext: {stem}")
    characters = Characters(tmp_path)
    second = characters.get("Ada (2)")
    assert characters.get(second.name) == characters.get("b") == second
    characters.save(replace(second, greeting="Hi"), replacing="Ada (2)")
    assert [characters.get(name).greeting for name in characters.names()] == ["", "Hi"]


@pytest.mark.parametrize("name", ["", "x" * 201])
def test_a_new_name_is_held_to_the_same_rule_as_a_first_one(tmp_path, name):
    characters = Characters(tmp_path)
    characters.save(Character("Ada"))
    with pytest.raises(ActionError, match="1 to 200 characters"):
        characters.save(Character(name), replacing="Ada")
    assert characters.names() == ["Ada"]


@given(st.text(st.sampled_from("a :#-'\"\\\n\t\x85\xa0\u2028\ufeff\x1a`é🙂")))
def test_any_context_comes_back_from_its_file(text):
    character = Character("Ada", f"<{text}>")
    assert read_card("file", to_yaml(character.document())) == character
