"""A user's settings: the defaults, the settings file and their own changes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.preferences import Preferences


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


def test_the_models_defaults_fill_what_the_preset_and_the_user_leave_out(engine, workspace):
    engine.info.sampling_defaults = defaults = {"temperature": 0.6, "top_k": 20, "min_p": 0.1}
    account = workspace.account("ann")

    def values():
        sampling = account.request("hi").with_defaults(defaults).sampling
        assert all(getattr(sampling, name) == shown for name, shown in account.sampler_values.items())
        return sampling.temperature, sampling.top_k, sampling.min_p

    assert values() == (0.7, 40, 0.1)
    account.change({"preset": "Model defaults"})
    assert values() == (0.6, 20, 0.1)
    account.change({"top_k": 0})
    assert values() == (0.6, 0, 0.1)
    assert account.request("hi").with_defaults({}).sampling.temperature == 1  # another model may run it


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


def test_nobody_saves_over_a_built_in_preset_or_another_accounts(workspace):
    ann, bob = workspace.account("user:ann"), workspace.account("user:bob")
    for name in ("Balanced", "precise"):
        with pytest.raises(HalfbyteError, match="built in"):
            workspace.save_preset(ann, name)
    workspace.save_preset(ann, "Hers")
    for account, top_k in ((ann, 1), (bob, 2)):
        account.change({"preset": "Hers", "top_k": top_k})
    workspace.save_preset(ann, "Hers")
    with pytest.raises(HalfbyteError, match="did not make it"):
        workspace.save_preset(bob, "Hers")
    assert [workspace.presets.get(name)["top_k"] for name in ("Balanced", "Hers")] == [40, 1]


def test_changes_from_several_threads_are_all_kept(account):
    changes = [{"name1": "Ann"}, {"seed": 3}, {"top_k": 3}, {"min_p": 0.5}, {"theme": "dark"}]
    with ThreadPoolExecutor(len(changes)) as threads:
        list(threads.map(account.change, changes))
    assert account.preferences == Preferences(
        name1="Ann", seed=3, theme="dark", sampling={"top_k": 3, "min_p": 0.5}
    )
