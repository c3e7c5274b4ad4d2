import pytest

from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.presets import BUILT_IN, Presets, read_preset, to_sampling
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
