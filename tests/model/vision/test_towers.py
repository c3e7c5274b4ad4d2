"""Towers in folders, against transformers."""

import logging

import pytest
import torch

from halfbyte.loaders.pictures import PictureError
from tests.tiny_models import edit_json, edit_tensors, load, logit_error
from tests.tiny_seers import build_seer, picture, reference_rows

CASES = {
    "idefics3": ("idefics3", {}),
    "smolvlm": ("smolvlm", {}),
    "gemma3": ("gemma3", {}),
    "gemma4": ("gemma4", {"standardize": True}),
    "gemma4-clipped": ("gemma4", {"use_clipped_linears": True}),
    "gemma4_unified": ("gemma4_unified", {}),
    "qwen3_5": ("qwen3_5", {}),
}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    root = tmp_path_factory.mktemp("seers")

    def folder(case):
        if not (root / case).exists():
            build_seer(root / case, CASES[case][0], vision=CASES[case][1])
        return root / case

    return folder


def assert_sees_as(tower, image, expected, tolerance):
    tokens, rows, deepstack = expected
    view = tower.view(image)
    before, after = (
        tower.decoder.tokenizer.encode(text, False) for text in tower.text_form.split(tower.marker)
    )
    assert [*before, *view.tokens, *after] == tokens
    assert len({view.tokens[row] for row in view.rows}) == 1
    encoded = tower.encode(view)
    for ours, theirs in zip([encoded.rows, *encoded.deepstack], [rows, *deepstack], strict=True):
        assert ours.shape == theirs.shape == (len(view.rows), 128)
        assert logit_error(ours, theirs) < tolerance


@pytest.mark.parametrize("case", CASES)
def test_a_tower_gives_the_tokens_and_rows_of_transformers(seer, case):
    towers = {2e-4: load(seer(case)).tower, 4e-3: load(seer(case), "cpu").tower}
    for image in (picture(150, 70), picture(41, 67, seed=1)):
        expected = reference_rows(seer(case), image)
        for tolerance, tower in towers.items():
            assert_sees_as(tower, image, expected, tolerance)


@pytest.mark.parametrize("case", ["idefics3", "gemma3", "gemma4", "qwen3_5"])
def test_tiny_and_narrow_pictures_keep_their_colour(seer, case):
    tower = load(seer(case), "cpu").tower
    for size in ((1, 1), (3, 3), (3, 50), (50, 1), (1, 190)):
        view = tower.view(picture(1, 1).resize(size))
        colours = view.pixels.transpose(0, 1).flatten(1).unique(dim=1)
        assert colours.T.tolist() == [list(picture(1, 1).getpixel((0, 0)))], size
        assert len(tower.encode(view).rows) == len(view.rows) > 0


def test_a_strip_that_the_processor_refuses_is_a_fault_of_the_picture(seer):
    with pytest.raises(PictureError, match="2000 by 2 pixels"):
        load(seer("qwen3_5")).tower.view(picture(2000, 2))


def test_qwen_scales_a_large_picture_to_the_limit_of_tokens(tmp_path):
    folder = build_seer(tmp_path / "qwen", "qwen3_5")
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
def test_a_model_with_a_broken_tower_writes_text_and_says_why_it_cannot_see(tmp_path, caplog, damage, reason):
    damage(folder := build_seer(tmp_path / "broken"))
    with caplog.at_level(logging.WARNING):
        assert load(folder).tower is None
    assert "takes no pictures" in caplog.text
    assert reason in caplog.text
