"""Towers in folders, against transformers."""

import logging
import shutil

import pytest
import torch

from halfbyte.loaders.pictures import PictureError
from halfbyte.modules.cli.main import main
from tests.model.vision.conftest import CASES, assert_sees_as
from tests.tiny_models import CORPUS, edit_json, edit_tensors, load
from tests.tiny_seers import picture


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_tower_gives_the_tokens_and_rows_of_transformers(seer, case):
    assert_sees_as(load(seer(case), threads=1).tower, seer(case), 2e-4)
    assert_sees_as(load(seer(case), "cpu", threads=1).tower, seer(case), 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["idefics3", "gemma3", "gemma4", "qwen3_5"])
def test_tiny_and_narrow_pictures_keep_their_colour(seer, case):
    tower = load(seer(case), "cpu", threads=1).tower
    for size in ((1, 1), (3, 3), (3, 50), (50, 1), (1, 190)):
        view = tower.view(picture(1, 1).resize(size))
        colours = view.pixels.transpose(0, 1).flatten(1).unique(dim=1)
        assert colours.T.tolist() == [list(picture(1, 1).getpixel((0, 0)))], size
        assert len(tower.encode(view).rows) == len(view.rows) > 0


def test_a_strip_that_the_processor_refuses_is_a_fault_of_the_picture(seer):
    with pytest.raises(PictureError, match="2000 by 2 pixels"):
        load(seer("qwen3_5")).tower.view(picture(2000, 2))


def test_qwen_scales_a_large_picture_to_the_limit_of_tokens(seer, tmp_path):
    folder = shutil.copytree(seer("qwen3_5"), tmp_path / "qwen")
    edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 1024, "longest_edge": 2**24})
    view = load(folder).tower.view(picture(2000, 1000))
    assert (view.grid, len(view.rows)) == ((32, 64), 2048)


def test_threads_do_not_change_a_picture(seer):
    one, three = (load(seer("idefics3"), "cpu", threads=count).tower for count in (1, 3))
    view = one.view(picture(90, 60))
    assert torch.equal(one.encode(view).rows, three.encode(view).rows)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (
            lambda folder: (folder / "preprocessor_config.json").unlink(),
            "preprocessor_config.json is missing",
        ),
        (lambda folder: edit_json(folder / "preprocessor_config.json", image_std=[1, 2]), "image_std"),
        (
            lambda folder: edit_tensors(
                folder / "model.safetensors", {"model.vision_model.post_layernorm.bias": torch.zeros(3)}
            ),
            "model.vision_model.post_layernorm.bias has shape [3]",
        ),
    ],
)
def test_a_model_with_a_broken_tower_writes_text_and_says_why_it_cannot_see(
    seer, tmp_path, caplog, damage, reason
):
    damage(folder := shutil.copytree(seer("idefics3"), tmp_path / "broken"))
    with caplog.at_level(logging.INFO):
        assert load(folder).tower is None
    assert "takes no pictures" in caplog.text
    assert reason in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("case", ["idefics3", "qwen3_vl"])
def test_quantize_and_convert_keep_the_tower(seer, tmp_path, case):
    (text := tmp_path / "text.txt").write_text(" ".join(CORPUS * 9))
    four, back = tmp_path / "four", tmp_path / "back"
    flags = ["--calibration", str(text), "--window", "32", "--windows", "2", "--threads", "1"]
    assert main(["quantize", str(seer(case)), "--out", str(four), *flags]) == 0
    assert main(["convert", str(four), "--to", "float", "--out", str(back)]) == 0
    for folder in (four, back):
        assert_sees_as(load(folder, threads=1).tower, seer(case), 2e-4)
