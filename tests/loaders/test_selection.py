"""Finding a model's folder and weights, and what the flags do."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.locate import find_model, list_models
from tests.loaders.gptq_files import write_gptq
from tests.tiny_models import edit_json, edit_tensors, load

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def chosen(folder, **flags):
    return open_native_checkpoint(folder, WeightChoice(**flags)).store.path


def quantize_only(folder, path, **settings):
    write_gptq(folder, path, **settings)
    (folder / "model.safetensors").unlink()
    return path


@pytest.mark.parametrize(
    "place",
    [
        "llama-7b-4bit.pt",
        "LLaMA-7B-4bit.pt",
        "llama-7b-hf-4bit-64g.safetensors",
        "llama-7b-hf/llama-7b-4bit.pt",
        "llama-7b-hf/gptq_model-4bit-64g.bin",
        "llama-7b-hf/My Model.v1.compat.no-act-order.safetensors",
    ],
)
def test_weights_are_found_inside_or_beside_the_folder(llama, place):
    path = quantize_only(llama, llama.parent / place)
    (llama / "training_args.bin").write_text("not weights")
    (llama.parent / "llama-70b-4bit.pt").write_text("another model's")
    assert chosen(llama) == chosen(llama, bits=4) == path
    assert load(path).info.name == "llama-7b-hf"


def test_a_neighbour_replaces_float_weights_only_when_asked_and_only_if_it_is_theirs(llama):
    beside = write_gptq(llama, llama.parent / "llama-7b-4bit.pt")
    assert chosen(llama).name == "model.safetensors"
    assert chosen(llama, bits=4) == beside
    shutil.copytree(llama, llama.with_name("llama-7b"))
    assert chosen(llama, bits=4).name == "model.safetensors"


def test_flags_choose_among_files_by_their_tensors(llama):
    four = write_gptq(llama, llama / "x-4bit-64g.safetensors")
    coarse = write_gptq(llama, llama / "y-4bit.pt", group_size=1024)
    three = write_gptq(llama, llama / "unlabelled.pt", bits=3, group_size=32)
    assert chosen(llama) == four
    assert chosen(llama, group_size=-1) == coarse
    assert chosen(llama, bits=3) == chosen(llama, group_size=32) == three
    assert chosen(llama, bits=0).name == chosen(llama, bits=8).name == "model.safetensors"
    edit_json(llama / "quantize_config.json", model_file_base_name="unlabelled")
    assert chosen(llama) == three


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"bits": 3}, r"--gptq-bits 3 does not match .*w\.pt is 4-bit"),
        ({"bits": 0}, r"--gptq-bits 0 does not match .*4-bit"),
        ({"group_size": 128}, "--groupsize 128 does not match .*group size 64"),
        ({"family": "OPT"}, "holds a llama model, not OPT"),
        ({"family": "bert"}, "bert is not one of llama"),
        ({"bits": 5}, "give 2, 3, 4 or 8"),
        ({"group_size": 0}, "--groupsize 0"),
    ],
)
def test_a_flag_that_contradicts_the_files_names_both(llama, flags, message):
    quantize_only(llama, llama / "w.pt")
    with pytest.raises(LoadError, match=message):
        open_native_checkpoint(llama, WeightChoice(**flags))


def test_a_group_size_for_a_float_model_needs_bits(llama):
    with pytest.raises(LoadError, match="add --gptq-bits 4"):
        open_native_checkpoint(llama, WeightChoice(group_size=64))


def test_a_config_that_disagrees_with_the_tensors_is_reported(llama, caplog):
    quantize_only(llama, llama / "w.pt")
    edit_json(llama / "quantize_config.json", bits=8)
    assert open_native_checkpoint(llama).quantization.bits == 4
    assert "says 8 bits" in caplog.text


def test_the_flag_or_the_folders_name_gives_a_family_that_the_config_lacks(llama):
    edit_json(llama / "config.json", drop=["model_type", "architectures"])
    assert open_native_checkpoint(llama).spec.family == "llama"
    renamed = llama.rename(llama.with_name("mystery"))
    assert open_native_checkpoint(renamed, WeightChoice(family="LLaMA")).spec.family == "llama"
    with pytest.raises(LoadError, match="give --gptq-model-type"):
        open_native_checkpoint(renamed)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_reported(llama, indexed):
    tensors = load_file(llama / "model.safetensors")
    shards = {name: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, llama / shard)
    (llama / "model.safetensors").unlink()
    if indexed:
        edit_json(llama / "pytorch_model.bin.index.json", weight_map=shards)
    assert set(open_native_checkpoint(llama).store) == set(tensors)
    (llama / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(LoadError, match=r"00002-of-00002\.bin is missing|1 of the 2 shards"):
        open_native_checkpoint(llama)


@pytest.mark.parametrize("index", ["pytorch_model.bin", "model.safetensors"])
@pytest.mark.parametrize(
    "place", ["llama-7b-4bit.pt", "llama-7b-hf/model.safetensors", "llama-7b-hf/vicuna.safetensors"]
)
def test_an_index_left_without_its_shards_hides_no_weights(llama, index, place):
    path = quantize_only(llama, llama / f"new{Path(place).suffix}").rename(llama.parent / place)
    edit_json(llama / f"{index}.index.json", weight_map={"a": index.replace(".", "-00001-of-00001.")})
    assert chosen(llama) == chosen(llama, bits=4) == chosen(path) == path


def test_an_index_cannot_point_outside_its_folder(llama):
    shutil.copy(llama / "model.safetensors", llama.parent / "outside.safetensors")
    shards = {"a": "../outside.safetensors", "b": "model.safetensors"}
    edit_json(llama / "model.safetensors.index.json", weight_map=shards)
    with pytest.raises(LoadError, match="its own folder"):
        open_native_checkpoint(llama)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("contents", "message"), [(POINTER, "git lfs pull"), ("", "empty"), ("<html>", "download")]
)
def test_a_file_that_was_never_really_downloaded(llama, name, contents, message):
    (llama / name).write_text(contents)
    with pytest.raises(LoadError, match=f"{name} .*{message}"):
        load(llama)


def test_a_pointer_is_passed_over_for_a_real_file(llama):
    (llama / "a-4bit.safetensors").write_text(POINTER)
    assert chosen(llama).name == "model.safetensors"


def test_an_unrelated_file_is_passed_over_but_a_broken_quantized_one_is_not(llama):
    save_file({"w": torch.zeros(1)}, llama / "consolidated.safetensors")
    assert chosen(llama, bits=4).name == "model.safetensors"
    (llama / "x-4bit.pt").write_bytes(b"PK")
    with pytest.raises(LoadError, match=r"x-4bit\.pt is truncated"):
        chosen(llama, bits=4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_edited_by_hand(llama, encoding):
    spec, path = open_native_checkpoint(llama).spec, llama / "config.json"
    edit_json(path, hidden_size="128", num_hidden_layers=2.0, hidden_act="SiLU ", eos_token_id=["7", 8.0])
    path.write_text(path.read_text(), encoding)
    model = load(llama)
    assert (model.runner.spec, model.tokenizer.eos_ids) == (spec, {2, 7, 8})


def test_a_folder_with_no_weights(llama):
    (llama / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=r"llama-7b-hf-4bit\.pt beside it"):
        load(llama)


def test_scales_that_are_not_numbers(llama):
    path = quantize_only(llama, llama / "w.safetensors")
    edit_tensors(path, {"model.layers.1.mlp.up_proj.scales": torch.full((2, 256), torch.nan)})
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.up_proj is damaged.*finite"):
        load(llama)


def test_weights_in_an_8_bit_float_format_are_refused(llama):
    tensors = {
        name: tensor.to(torch.float8_e4m3fn)
        for name, tensor in load_file(llama / "model.safetensors").items()
    }
    save_file(tensors, llama / "model.safetensors")
    with pytest.raises(LoadError, match="float8"):
        load(llama)


def test_names_paths_and_downloaded_ids_are_found(llama, monkeypatch):
    models = llama.parent
    shutil.copytree(llama, models / "Org_Name")
    shutil.copytree(llama, models / ".Org_Other.partial")
    (models / "notes").mkdir()
    monkeypatch.chdir(llama)
    assert list_models(models) == ["llama-7b-hf", "Org_Name"]
    assert list_models(models / "absent") == []
    assert find_model("llama-7b-hf", models) == find_model(str(llama), models / "absent") == llama
    assert find_model(".", models) == llama
    assert find_model("Org/Name", models) == models / "Org_Name"
    with pytest.raises(LoadError, match="give one of llama-7b-hf, Org_Name"):
        find_model("typo", models)
    with pytest.raises(LoadError, match=r"no config\.json"):
        find_model("notes", models)


def test_the_front_process_needs_no_torch():
    modules = (
        "halfbyte.loaders.sources.locate, halfbyte.loaders.tokenizer.tokenizer, halfbyte.modules.model.info"
    )
    code = f"import sys, {modules}; print('torch' in sys.modules, 'transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False False\n"
