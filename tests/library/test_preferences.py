import json

from halfbyte.modules.library.documents import to_yaml
from halfbyte.modules.library.preferences import Preferences, read_settings
from tests.library.samples import however_saved


@however_saved
def test_settings_of_2023_and_of_today(save):
    march = {
        "name1": "Zoë",
        "context": "A talk.",
        "stop_at_newline": True,
        "presets": {"default": "Creative"},
    }
    changes, unused = read_settings("s.json", save(json.dumps(march | {"prompts": {}}, indent=1)))
    expected = Preferences(
        name1="Zoë", custom_system_message="A talk.", stopping_strings=["\n"], preset="Creative"
    )
    assert (Preferences(**changes), unused) == (expected, ["prompts"])

    today = 'dark_theme: no\nmode: chat\ncustom_stopping_strings: \'"\\nYou:", "a,b"\'\ntop_k: 5\nsd-url: x\n'
    changes, unused = read_settings("s.yaml", save(today))
    expected = Preferences(
        theme="light", mode="chat", stopping_strings=["\nYou:", "a,b"], sampling={"top_k": 5}
    )
    assert (Preferences(**changes), unused) == (expected, ["sd-url"])
    assert Preferences(**read_settings("s.yaml", to_yaml(expected.document()))[0]) == expected
