"""Towers that llama.cpp's own converter wrote, against transformers on their folders."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.mmproj import mmproj_names
from halfbyte.loaders.vision.kinds import promises_tower
from halfbyte.modules.cli.main import main
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.engine.test_pictures import error_against_transformers
from tests.gguf_writer import Contents
from tests.loaders.gguf.test_retrievers import llama_cpp  # noqa: F401
from tests.loaders.stores import ollama_pull
from tests.model.vision.conftest import CASES, assert_sees_as
from tests.tiny_models import load

CONVERTED = [case for case in CASES if case != "smolvlm"]
# The converter expects real vocabularies, draft layers in Qwen3.5, and sound beside the unified embedder.
CONVERT = """
import json, pathlib, sys
import convert_hf_to_gguf
from conversion import base, gemma
base.TextModel.get_vocab_base_pre = lambda model, _: "qwen2"
gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
for folder in map(pathlib.Path, sys.argv[1:]):
    config = json.loads((folder / "config.json").read_text())
    if folder.name == "idefics3":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]  # as the real ones say
    if "unified" in folder.name:
        config["audio_config"] = {"audio_embed_dim": 8}
    (folder / "config.json").write_text(json.dumps(config))
    jobs = {"model": ["--no-mtp"] * ("3_5" in folder.name), "mmproj-F16": ["--mmproj"]}
    if folder.name == "qwen3_vl":
        jobs["mmproj-Q8_0"] = ["--mmproj", "--outtype", "q8_0"]
    (out := folder.with_name(folder.name + "-GGUF")).mkdir()
    for name, flags in jobs.items():
        sys.argv[1:] = [str(folder), "--outtype", "f16", "--outfile", f"{out}/{name}.gguf", *flags]
        convert_hf_to_gguf.main()
"""
# From llama.cpp's names to those of Ollama's converter.
OLLAMA_NAMES = {
    "gemma3": {
        r"v\.(patch|position)_embd": r"v.\1_embedding",
        "post_ln": "post_layernorm",
        r"ln(\d)": r"layer_norm\1",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    },
    "gemma4-small": {},
    "qwen3_vl": {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        r"^mm\.0": "v.merger.linear_fc1",
        r"^mm\.2": "v.merger.linear_fc2",
        r"ln(\d)": r"norm\1",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        r"deepstack\.(\d)\.fc": r"deepstack_merger.\1.linear_fc",
        r"deepstack\.": "deepstack_merger.",
    },
}


@pytest.fixture(scope="module")
def gguf_of(llama_cpp, seer, tmp_path_factory):  # noqa: F811
    """Gives a case's model.gguf, which has its mmproj beside it."""
    root = tmp_path_factory.mktemp("converted")
    folders = [shutil.copytree(seer(case), root / case) for case in CONVERTED]
    weights = root / "gemma3/model.safetensors"  # the converter knows only the makers' names
    level = re.compile(r"^vision_tower\.(?!vision_model)")
    tensors = {
        level.sub("vision_tower.vision_model.", name): one.clone() for name, one in load_file(weights).items()
    }
    save_file(tensors, weights)
    command = [sys.executable, "-B", "-c", CONVERT, *folders]
    result = subprocess.run(command, cwd=llama_cpp, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return lambda case: root / f"{case}-GGUF/model.gguf"


def tower_of(path, **options):
    return like_the_folders(load(path, "cpu", threads=1, **options).tower)


def like_the_folders(tower):
    """A GGUF states neither of these, and the tiny folders have less than their makers."""
    if hasattr(tower, "max_tokens"):
        tower.max_tokens = 70
    if hasattr(tower, "size"):
        tower.size["shortest_edge"] = 1024
    return tower


@pytest.mark.slow
@pytest.mark.parametrize("case", CONVERTED)
def test_the_mmproj_beside_a_model_sees_as_transformers_does(gguf_of, seer, case):
    model = load(gguf_of(case), "cpu", threads=1)
    tower = like_the_folders(model.tower)
    assert tower.path.name == "mmproj-F16.gguf"
    assert promises_tower(gguf_of(case), None) and promises_tower(seer(case), None)
    both_ways = {"gemma3": "all", "gemma4": "windows", "gemma4_unified": "windows"}.get(case)
    assert tower.both_ways == load(seer(case)).tower.both_ways == both_ways
    assert_sees_as(tower, seer(case), 4e-3)
    assert error_against_transformers(seer(case), model) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("case", CONVERTED)
def test_a_reply_about_pictures_has_transformers_logits(gguf_of, seer, case):
    model = load(gguf_of(case))
    like_the_folders(model.tower)
    assert error_against_transformers(seer(case), replace(model, tokenizer=load(seer(case)).tokenizer)) < 4e-3


@pytest.mark.slow
def test_a_named_mmproj_wins_and_may_be_quantized(gguf_of, seer):
    eight = gguf_of("qwen3_vl").with_name("mmproj-Q8_0.gguf")
    tower = tower_of(gguf_of("qwen3_vl"), mmproj=eight)
    assert tower.path == eight
    assert_sees_as(tower, seer("qwen3_vl"), 0.04)


@pytest.mark.slow
def test_the_first_mmproj_files_have_up_and_down_swapped(gguf_of, seer, tmp_path):
    contents = Contents.read(gguf_of("gemma3").with_name("mmproj-F16.gguf"))
    other = {"up": "down", "down": "up"}
    contents.tensors = {
        re.sub("up|down", lambda found: other[found[0]], name): one for name, one in contents.tensors.items()
    }
    assert_sees_as(
        tower_of(gguf_of("gemma3"), mmproj=contents.write(tmp_path / "old.gguf")), seer("gemma3"), 4e-3
    )


def as_ollama_has_it(path, renames):
    model, tower = Contents.read(path), Contents.read(path.with_name("mmproj-F16.gguf"))
    prefix = model.metadata["general.architecture"] + ".vision."
    for key, value in tower.metadata.items():
        if key == "clip.vision.is_deepstack_layers":
            model.metadata[prefix + "deepstack_visual_indexes"] = np.flatnonzero(value).tolist()
        elif key.startswith("clip.vision."):
            model.metadata[key.replace("clip.vision.", prefix)] = value
    tensors = {name: one.data for name, one in tower.tensors.items()}
    if (second := tensors.pop("v.patch_embd.weight.1", None)) is not None:
        frames = np.stack([tensors["v.patch_embd.weight"], second], 2)
        tensors["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
    for name, values in tensors.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        roles = "qkv" if "qkv" in name else ["qkv"]
        for role, part in zip(roles, np.split(values, len(roles)), strict=True):
            model.tensors[name.replace("qkv", role)] = part
    return model


@pytest.mark.slow
@pytest.mark.parametrize("case", [*OLLAMA_NAMES, "idefics3"])
def test_ollama_keeps_a_tower_in_the_models_file_or_in_a_layer(gguf_of, seer, tmp_path, user_home, case):
    path = gguf_of(case)
    files = {"model": path, "projector": path.with_name("mmproj-F16.gguf")}
    if case in OLLAMA_NAMES:
        files = {"model": as_ollama_has_it(path, OLLAMA_NAMES[case]).write(tmp_path / "whole.bin")}
    assert promises_tower(files["model"], None)
    layers = {kind: file.read_bytes() for kind, file in files.items()}
    ollama_pull(user_home / ".ollama/models", "seer/latest", **layers)
    model = load_model(plan_load(LoadOptions(model="seer", model_dir=tmp_path, kernels="cpu", threads=1)))
    assert_sees_as(like_the_folders(model.tower), seer(case), 4e-3)


@pytest.mark.slow
def test_an_mmproj_that_does_not_belong_is_refused_if_named_and_passed_over_if_found(
    gguf_of, tmp_path, caplog
):
    model, tower = gguf_of("gemma3"), gguf_of("gemma3").with_name("mmproj-F16.gguf")
    (cut := tmp_path / "mmproj-cut.gguf").write_bytes(tower.read_bytes()[:-999])
    narrow, unknown = Contents.read(tower), Contents.read(tower)
    narrow.tensors["mm.input_projection.weight"] = np.ones((64, 96), np.float16)
    unknown.metadata["clip.projector_type"] = "pixtral"
    for path, reason in {
        tmp_path / "absent.gguf": "is not a file",
        model: "holds no tower",
        cut: "download it again",
        narrow.write(tmp_path / "narrow.bin"): r"has shape \[64, 96\], but the model calls for \[64, 128\]",
        unknown.write(tmp_path / "unknown.bin"): "of the kind .?pixtral",
        gguf_of("qwen3_5").with_name(tower.name): "a tower for qwen3_vl, and the model is gemma3",
    }.items():
        with pytest.raises(LoadError, match=reason):
            load(model, mmproj=path)
    with pytest.raises(LoadError, match="deepstack"):
        load(gguf_of("qwen3_5"), mmproj=gguf_of("qwen3_vl").with_name(tower.name))
    assert load(shutil.copy(model, tmp_path / "model.gguf")).tower is None
    assert f"takes no pictures: {cut}" in caplog.text


@pytest.mark.slow
def test_convert_says_how_a_ggufs_copy_can_see(gguf_of, seer, tmp_path, caplog):
    assert main(["convert", str(gguf_of("idefics3")), "--to", "float", "--out", str(tmp_path / "copy")]) == 0
    tower = gguf_of("idefics3").with_name("mmproj-F16.gguf")
    assert f"takes no pictures, unless it is served with --mmproj {tower}" in caplog.text
    assert load(tmp_path / "copy").tower is None and not promises_tower(tmp_path / "copy", None)
    assert_sees_as(tower_of(tmp_path / "copy", mmproj=tower), seer("idefics3"), 4e-3)


@pytest.mark.parametrize(
    ("model", "others", "best"),
    [
        ("a-Q4_K_M.gguf", ["a-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-BF16.gguf"], "mmproj-BF16.gguf"),
        ("a-Q4_K_M.gguf", ["mmproj-a-Q8_0.gguf", "mmproj-a-f16.gguf"], "mmproj-a-f16.gguf"),
        ("a-Q4_K_M.gguf", ["mmproj-model-f16-4B.gguf"], "mmproj-model-f16-4B.gguf"),
        ("a.Q4_K_M.gguf", ["b.Q8_0.gguf", "b.mmproj-f16.gguf", "a.mmproj-Q8_0.gguf"], "a.mmproj-Q8_0.gguf"),
        ("a-Q4_K_M.gguf", ["b-Q8_0.gguf", "mmproj-F16.gguf"], None),
        ("Q8_0/a-Q8_0.gguf", ["mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("a-Q8_0.gguf", ["other/mmproj-F16.gguf", "._mmproj-F16.gguf", "mmproj-F16.gguf.part"], None),
    ],
)
def test_an_mmproj_is_chosen_by_its_name(model, others, best):
    assert next(iter(mmproj_names(model, [model, *others])), None) == best
