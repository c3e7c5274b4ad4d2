"""The user-data folder and the chat exports that the release wrote open whole."""

import json
import re

import pytest
import yaml

from tests.released.clients import ACCOUNT, get, open_tab, post
from tests.released.release import DATA, assert_holds

# Each chat's title, newest first, and the name of its export.
CHATS = {"Keeper, hello": "character", "Привет, 世界 🙂 hello": "attachment", "Versions": "versions"}
DELETED_CHAT, REMOVED_MESSAGE = "e50a9f1aaf879a1b", 12


def released_export(name):
    return json.loads((DATA / f"exports/{name}.json").read_text(encoding="utf-8"))


def chat_ids(server):
    return {chat["title"]: chat["id"] for chat in get(server, "/ui/chats")}


def shown_texts(chat):
    return [message["text"] for message in chat["messages"]]


def exported_yaml(server, kind, name=""):
    return yaml.safe_load(server.http.get(f"/ui/export/{kind}", params={"name": name}).content)


def renumbered(export):
    """An import gives the messages new ids."""
    ids = {0: 0} | {message["id"]: number for number, message in enumerate(export["messages"], 1)}
    messages = [each | {"id": ids[each["id"]], "parent": ids[each["parent"]]} for each in export["messages"]]
    return export | {"messages": messages}


def test_chats_are_listed(stored_server):
    titles = [chat["title"] for chat in get(stored_server, "/ui/chats")]
    assert titles == ["Keeper, hello", "Shortened hello", "Привет, 世界 🙂 hello", "Versions"]


@pytest.mark.parametrize("title", CHATS)
def test_chat_has_every_message(stored_server, title):
    export = get(stored_server, f"/ui/chats/{chat_ids(stored_server)[title]}/export.json")
    assert_holds(export, released_export(CHATS[title]))


def test_chosen_versions_are_shown(stored_server):
    path, reply = f"/ui/chats/{chat_ids(stored_server)['Versions']}", "Good **day** to you."
    chat = get(stored_server, path)
    assert shown_texts(chat) == ["First hello", reply, "Again hello", reply]
    assert [len(message["versions"]) for message in chat["messages"]] == [1, 2, 2, 1]
    assert get(stored_server, f"{path}/prompt") == f"First hello {reply} Again hello"
    assert "Again hello" in stored_server.http.get(f"{path}/export.md").text


def test_deleted_chat_can_be_restored(stored_server):
    post(stored_server, f"/ui/chats/{DELETED_CHAT}/deleted", deleted=False)
    listed = chat_ids(stored_server)
    export = get(stored_server, f"/ui/chats/{DELETED_CHAT}/export.json")
    post(stored_server, f"/ui/chats/{DELETED_CHAT}/deleted", deleted=True)
    assert listed["Deleted hello"] == DELETED_CHAT
    assert_holds(export, released_export("deleted"))


def test_removed_turn_can_be_restored(stored_server):
    path = f"/ui/chats/{chat_ids(stored_server)['Shortened hello']}"
    before = shown_texts(get(stored_server, path))
    after = shown_texts(post(stored_server, path, action="choose", message=REMOVED_MESSAGE))
    assert before == ["Shortened hello", "Good **day** to you."]
    assert after == [*before, "A removed turn hello", "Good **day** to you."]


def test_account_has_its_own_chats_and_notebook(server):
    (chat,) = server.http.get("/ui/chats", auth=ACCOUNT).json()
    export = server.http.get(f"/ui/chats/{chat['id']}/export.json", auth=ACCOUNT).json()
    assert_holds(export, released_export("account"))
    assert server.http.get("/ui/notebook", auth=ACCOUNT).json() == "Ada's notes"


@pytest.mark.parametrize("name", CHATS.values())
def test_export_is_imported(stored_server, name):
    file = DATA / f"exports/{name}.json"
    imported = stored_server.http.post(
        "/ui/import/chat", params={"name": file.name}, content=file.read_bytes()
    )
    path = f"/ui/chats/{imported.json()['key']}"
    export = get(stored_server, f"{path}/export.json")
    post(stored_server, f"{path}/deleted", deleted=True)
    assert_holds(renumbered(export), renumbered(released_export(name)))


def test_notebook(stored_server):
    assert get(stored_server, "/ui/notebook") == "Il était une fois…\n\n  第二行 🙂\n"


def test_changed_settings_lie_over_the_settings_file(stored_server):
    from_file = {"name1": "Zoë", "name2": "Helper", "max_new_tokens": 64, "stopping_strings": ["FIN"]}
    changed = {
        "theme": "dark",  # the file says light
        "seed": 7,
        "custom_system_message": "Sé breve.",
        "mode": "chat",
        "truncation_length": 200,
        "character": "Keeper",
        "preset": "Careful",
        "min_p": 0.02,
    }
    assert_holds(exported_yaml(stored_server, "settings"), from_file | changed)


def test_characters(stored_server):
    persona = "Keeper's Persona: {{char}} keeps a lighthouse."
    characters = [
        {"name": "Keeper", "greeting": "Bonsoir, {{user}} 🌊", "context": persona},
        {
            "name": "Q/A: bot?",
            "greeting": "Спроси меня.",
            "context": "Answers briefly.",
            "your_name": "Asker",
        },
    ]
    assert post(stored_server, "/ui/draft")["characters"] == ["Keeper", "Q/A: bot?"]
    for character in characters:
        assert_holds(exported_yaml(stored_server, "character", character["name"]), character)
    picture = stored_server.http.get("/ui/picture", params={"name": "Keeper"})
    assert picture.content == (DATA / "user_data/characters/Keeper.png").read_bytes()


def test_character_reaches_the_api(stored_server):
    body = {"messages": [{"role": "user", "content": "Hello"}], "character": "Keeper", "mode": "chat"}
    assert "Keeper keeps a lighthouse." in post(stored_server, "/v1/internal/chat-prompt", **body)["prompt"]


def test_presets(stored_server):
    names = {name for name, _ in open_tab(stored_server, "Settings")["Sampling preset"]["choices"]}
    assert names >= {"Balanced", "Creative", "Precise", "Deterministic", "Careful", "Top three"}
    careful = {"temperature": 0.3, "top_p": 0.8, "repetition_penalty": 1.15, "repetition_penalty_range": 1024}
    assert_holds(exported_yaml(stored_server, "preset", "Careful"), careful)
    best = post(stored_server, "/v1/internal/logits", prompt="Hello", preset="Top three", use_samplers=True)
    assert sum(probability > 0 for probability in best.values()) == 3


def test_recent_speeds(stored_server):
    plot = str(open_tab(stored_server, "Compare"))
    dots = re.findall(r"scripted · 16-bit: ([\d.]+) tokens/s at (\d+) tokens", plot)
    assert [int(tokens) for _, tokens in dots] == [4, 10, 4, 10, 11, 4, 12, 4, 13]
    assert (dots[0][0], dots[-1][0]) == ("1124.3", "2125.3")


def test_remembered_loading_options(stored_server):
    post(stored_server, "/v1/completions", model="gptq", prompt="Hello", max_tokens=1)
    info = post(stored_server, "/api/v1/model", action="info")["result"]
    assert info["shared.settings"]["truncation_length"] == 500
    expected = {"Precision": 4, "Group size": 32, "Context size": "500", "Threads": "1", "Family": "llama"}
    assert_holds(open_tab(stored_server, "Models"), expected)
