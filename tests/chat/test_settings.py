"""Presets, settings and remembered loading options."""

import json

import pytest

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.documents import to_yaml
from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.preferences import Preferences, read_settings
from halfbyte.modules.library.presets import BUILT_IN, Presets, read_preset, to_sampling
from halfbyte.modules.library.remembered_options import remember, with_remembered
from halfbyte.modules.model.options import LoadOptions
from tests.library.samples import however_saved


@however_saved
@pytest.mark.parametrize(
    ("text", "values", "unused"),
    [
        (
            "do_sample=True,\ntemperature = 2.5,\ntokens=9\nnum_beams=1\n",
            {"temperature": 1.99, "top_k": 50},
            [],
        ),
        ("do_sample=False\ntop_k=4\npenalty_alpha=0.6", {"temperature": 0, "top_k": 4}, ["penalty_alpha"]),
        ("min_p: 5e-2\ntop_k: 20.0\ntfs: 0.9\ntop_a: 0\n", {"min_p": 0.05, "top_k": 20}, ["tfs"]),
        ("temperature_last: true", {"temperature_last": True}, []),
        ("repetition_penalty: 1.1\n", {"repetition_penalty": 1.1, "repetition_penalty_range": 1024}, []),
    ],
)
def test_each_kind_of_preset(text, values, unused, save):
    assert read_preset("Big O (v1.2).txt", save(text)) == ("Big O (v1.2)", values, unused)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not a preset"),
        ("temperature=1+1", "temperature is '1\\+1', but should be a number"),
        ("temperature: 0,7", "temperature is '0,7'"),
        ("top_p: 7", "top_p is 7.0, but must be between"),
        ("top_k: 1.5", "whole number"),
    ],
)
def test_a_bad_preset_is_refused_and_never_evaluated(text, complaint):
    with pytest.raises(BadFile, match=f"^p.txt: .*{complaint}"):
        read_preset("p.txt", text.encode())


def test_a_saved_preset_hides_a_built_in_one_until_it_is_deleted(tmp_path):
    presets = Presets(tmp_path)
    assert len({to_sampling(presets.get(name)) for name in presets.names()}) == len(BUILT_IN)
    presets.save("Precise", {"repetition_penalty": 1.2})
    assert Presets(tmp_path).get("Precise") == {"repetition_penalty": 1.2}
    assert presets.add_file("Precise.yaml", b"top_k: 2") == ("Precise (2)", [])
    presets.delete("Precise")
    assert presets.get("Precise") == BUILT_IN["Precise"]


def test_importing_a_preset_again_leaves_its_file_as_it_is(tmp_path):
    file, data = tmp_path / "presets/Mine.yaml", b"top_k: 2\ntfs: 0.9\n"
    file.parent.mkdir()
    file.write_bytes(data)
    assert Presets(tmp_path).add_file("Mine.yaml", data) == ("Mine", ["tfs"])
    assert file.read_bytes() == data


def test_a_name_that_wraps_in_its_file_is_not_taken_for_an_assignment(tmp_path):
    name = "For long stories, " * 4 + "with temp=1.3"
    Presets(tmp_path).save(name, {"temperature": 1.3})
    assert Presets(tmp_path).get(name) == {"temperature": 1.3}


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


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b"# nothing\r\n", "".encode("utf-16")])
def test_an_empty_settings_file_gives_the_defaults(open_workspace, tmp_path, data):
    (tmp_path / "settings.yaml").write_bytes(data)
    assert open_workspace().account("").preferences == Preferences()


@pytest.mark.parametrize(
    ("text", "fault"),
    [("seed: 1\nname1: [a\n", "line 3 is not valid YAML"), ("seed: many", "seed is 'many'")],
)
def test_a_malformed_settings_file_is_named_with_its_fault(open_workspace, tmp_path, text, fault):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(BadFile, match=f"{tmp_path}/settings.yaml: {fault}"):
        open_workspace()


def test_the_later_of_a_change_in_the_page_and_one_in_the_file_wins(open_workspace, tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("name1: File\nseed: 1")
    open_workspace(settings_file=file).account("ann").change({"name1": "Page", "seed": 2})
    file.write_text("name1: File\nseed: 3")
    workspace = open_workspace(settings_file=file)
    assert workspace.account("ann").preferences == Preferences(name1="Page", seed=3)
    assert workspace.account("bob").preferences == Preferences(name1="File", seed=3)


def test_a_bad_change_alters_nothing_and_a_preset_resets_the_sliders(account):
    account.change({"top_k": 3})
    account.change({"min_p": 0.5})
    with pytest.raises(HalfbyteError, match="top_p"):
        account.change({"top_p": 9, "name1": "Ann"})
    assert account.preferences == Preferences(sampling={"top_k": 3, "min_p": 0.5})
    account.change({"preset": "Balanced"})
    assert account.preferences == Preferences()


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1e30},
        {"max_new_tokens": 1e30},
        {"truncation_length": 1e10},
        {"stopping_strings": ["a" * 2000]},
        {"stopping_strings": ["a"] * 300},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_no_request_could_carry_is_refused_at_once(account, change):
    with pytest.raises(HalfbyteError, match=next(iter(change))):
        account.change(change)
    assert account.preferences == Preferences()


def test_settings_may_name_a_character_by_its_file(open_workspace, tmp_path, caplog):
    (tmp_path / "characters").mkdir()
    (tmp_path / "characters/Assistant.yaml").write_text("name: AI\ngreeting: Hi")
    (tmp_path / "settings.yaml").write_text("character: Assistant")
    workspace = open_workspace()
    assert workspace.conversations.draft(workspace.account("")).character.name == "AI"
    assert caplog.messages == []


def test_loading_options_are_remembered_for_each_model_and_a_flag_wins(tmp_path):
    def options(model, **flags):
        return LoadOptions(model=model, model_dir=tmp_path, **flags)

    (tmp_path / "config-user.yaml").write_text(
        "c++ (7b)$:\n  wbits: 4\n  groupsize: None\n.*OPT:\n  n_ctx: 99\n"
    )
    remember("org_a", {"bits": 4, "context_size": 512, "threads": None}, tmp_path)
    remember("b", {"bits": 0}, tmp_path)
    assert with_remembered(options("org/a", bits=8), tmp_path) == options("org/a", bits=8, context_size=512)
    for model, flags in [
        ("b", {"bits": 0}),
        ("c++ (7b)", {"bits": 4}),
        ("my-opt", {"context_size": 99}),
        ("d", {}),
    ]:
        assert with_remembered(options(model), tmp_path) == options(model, **flags)

    (tmp_path / "models.yaml").write_text("halfbyte: 2")
    with pytest.raises(BadFile, match="newer halfbyte"):
        remember("b", {}, tmp_path)
    assert (tmp_path / "models.yaml").read_text() == "halfbyte: 2"
