"""convert --to marlin, gptq and float, and inspect."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.modules.cli.main import main
from halfbyte.modules.convert import marlin, shards
from halfbyte.modules.convert.output import ConvertError
from halfbyte.modules.convert.writer import write_quantized
from tests.convert.commands import convert
from tests.loaders.test_formats import copy_of, random_weight
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_json, load, logit_error, logits_of


def fixture(case):
    return shared_path("checkpoints") / case


def error_against(case, logits_for):
    expected = load_file(fixture("expected") / f"{case}.safetensors")
    return logit_error(logits_for(expected["input_ids"]), expected["logits"][0])


def quantized_copy(source, folder, make):
    """`make` gives each block linear's weight, or None to leave it."""
    checkpoint = open_native_checkpoint(source)
    folder.mkdir()
    weights = {linear.name: weight for linear in checkpoint.block_linears() if (weight := make(linear))}
    write_quantized(checkpoint, folder, "gptq", replacements=weights)
    return folder


@pytest.mark.parametrize("grouping", ["128g", "channel"])
def test_marlin_matches_its_own_converter_bit_for_bit(tmp_path, grouping):
    source, twin = fixture(f"llama-sym-{grouping}"), fixture(f"llama-marlin-{grouping}")
    assert convert("--model-id", source, "--save-path", tmp_path / "marlin") == 0
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "marlin", twin))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    stated, wanted = (json.loads((one / "config.json").read_text()) for one in (tmp_path / "marlin", twin))
    assert wanted["quantization_config"].items() <= stated["quantization_config"].items()
    assert (tmp_path / "marlin/tokenizer.model").read_bytes() == (source / "tokenizer.model").read_bytes()

    assert convert(twin, "--to", "gptq", "--out", tmp_path / "back") == 0
    back, original = load_file(tmp_path / "back/model.safetensors"), load_file(*source.glob("*.safetensors"))
    torch.testing.assert_close(back, {name: original[name] for name in back}, rtol=0, atol=0)


def test_marlin_keeps_real_biases_and_prints_a_sample(tmp_path, capsys, caplog):
    source = build_model(tmp_path / "float", "opt", hidden_size=256)
    assert not marlin.planned_obstacles(open_native_checkpoint(source), bits=4, group_size=128)
    gptq = quantized_copy(
        source, tmp_path / "opt", lambda one: random_weight(256, 256, 4, 128, symmetric=True)
    )
    assert convert("opt", "--to", "marlin", "--model-dir", tmp_path, "--do-generation") == 0
    assert len(capsys.readouterr().out.removeprefix("The capital of France is").strip()) > 0
    assert torch.equal(*(logits_of(load(one), [1, 5, 9]) for one in (gptq, tmp_path / "opt-marlin")))
    assert "warning" not in caplog.text.lower()


def test_marlin_lists_every_obstacle_and_writes_nothing(tmp_path, capsys):
    def make(linear):
        last = linear.name == "model.layers.1.mlp.down_proj"
        shape = (linear.out_features, linear.in_features)
        return random_weight(
            *shape, 3 if last else 4, 64, symmetric=not last, act_order="q_proj" in linear.name
        )

    source = quantized_copy(build_model(tmp_path / "float", intermediate_size=192), tmp_path / "gptq", make)
    assert convert(source, "--to", "marlin", "--out", tmp_path / "out") == 1
    error = capsys.readouterr().err
    for reason in ("3 bits", "group size is 64", "asymmetric", "act-order", "192 inputs", "128 outputs"):
        assert reason in error
    assert "not 4 (model.layers.1.mlp.down_proj)" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "gptq"]


CASES = [
    "llama-legacy-b3",
    "opt-legacy",
    "llama-sharded",
    "gptj-autogptq",
    "llama-dynamic",
    "llama-awq",
    "llama-w4a16",
]


@pytest.mark.parametrize("case", CASES)
def test_to_gptq_in_shards_keeps_the_logits(tmp_path, monkeypatch, caplog, case):
    monkeypatch.setattr(shards, "SHARD_BYTES", 300_000)
    assert convert(fixture(case), "--to", "gptq", "--out", tmp_path / "out") == 0
    caplog.clear()
    model = load(tmp_path / "out")
    assert error_against(case, lambda ids: logits_of(model, ids[0].tolist())) < 2e-3
    assert model.info.format == ("gptq_v2" if case == "llama-awq" else "gptq")
    assert "WARNING" not in caplog.text
    first, *others = sorted((tmp_path / "out").glob("model-*.safetensors"))
    with safe_open(first, "pt") as file:
        assert others and file.metadata() == {"format": "pt", "halfbyte_format_version": "1"}


@pytest.mark.parametrize("case", [*CASES, "llama-marlin-channel", "neox-ft-parallel"])
def test_to_float_opens_in_transformers(tmp_path, case):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    flags = ["--tokenizer", fixture("neox-float-parallel")] if "-ft-" in case else []
    assert convert(fixture(case), "--to", "float", "--dtype", "fp32", "--out", tmp_path / "out", *flags) == 0
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert error_against(case, lambda ids: model(ids).logits[0]) < 1e-4
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.eos_token_id == model.config.eos_token_id
    if "legacy" in case:  # whose tokenizer settings had to be repaired
        assert tokenizer.encode("Hello") == load(tmp_path / "out").tokenizer.encode("Hello")


@pytest.mark.parametrize("case", ["llama-gptqmodel", "llama-sym-128g", "llama-awq"])
def test_a_result_that_gptqmodel_refuses_is_called_that(tmp_path, caplog, case):
    assert convert(fixture(case), "--to", "gptq", "--out", tmp_path / "out") == 0
    stated = json.loads((tmp_path / "out/quantize_config.json").read_text())
    is_refused = stated["checkpoint_format"] == "gptq" and not stated["sym"]
    assert ("GPTQModel refuses" in caplog.text) == is_refused == (case == "llama-gptqmodel")


def test_an_early_llama_whose_class_name_was_corrected_by_hand_is_repaired_too(tmp_path):
    source = copy_of("llama-legacy", tmp_path)
    edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert convert(source, "--to", "gptq", "--out", tmp_path / "out") == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert [config[f"{name}_token_id"] for name in ("bos", "eos", "pad")] == [1, 2, None]


def test_the_sources_quantization_settings_do_not_outlive_it(tmp_path):
    source = copy_of("llama-w4a16", tmp_path)
    stated = json.loads((source / "config.json").read_text())["quantization_config"]
    edit_json(source / "config.json", drop=["quantization_config"], compression_config=stated)
    assert convert(source, "--to", "float", "--out", tmp_path / "out") == 0
    assert "pack-quantized" not in (tmp_path / "out/config.json").read_text()


def test_gpt2s_transposed_matrices_survive_both_ways(tmp_path):
    source = build_model(tmp_path / "source", "gpt2")
    checkpoint = open_native_checkpoint(source)

    def make(linear):
        return None if "c_fc" in linear.name else round_to_nearest(checkpoint.projection(linear).weight, 8)

    gptq = quantized_copy(source, tmp_path / "gptq", make)
    exceptions = json.loads((gptq / "quantize_config.json").read_text())["dynamic"]
    assert list(exceptions) == [rf"-:transformer\.h\.{index}\.mlp\.c_fc$" for index in range(2)]
    assert convert(gptq, "--to", "float", "--out", tmp_path / "float") == 0
    original, result = (logits_of(load(folder), [1, 5, 9]) for folder in (source, tmp_path / "float"))
    assert 0 < logit_error(result, original) < 0.04


def test_scales_that_fp16_cannot_hold_are_refused(tmp_path):
    def make(linear):
        weight = random_weight(linear.out_features, linear.in_features, 4, 128)
        return QuantizedWeight(
            weight.codes, weight.scales.float() * 1e9, weight.zeros, 4, linear.in_features, 128
        )

    with pytest.raises(ConvertError, match="too large for fp16"):
        quantized_copy(build_model(tmp_path / "float"), tmp_path / "gptq", make)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--to", "gptq"], "`quantize`"),
        (["--to", "marlin"], "not quantized"),
        (["--to", "float", "--gptq-bits", "4"], "does not match"),
        (["--to", "marlin", "--dtype", "fp32"], "--dtype is for"),
        (["--to", "float", "-i_g", "2"], "--tensor-parallel is for"),
        (["--to", "float", "--model-id", "other"], "one model"),
        ([], "add --to"),
    ],
)
def test_requests_that_make_no_sense(tmp_path, capsys, words, message):
    assert convert(fixture("neox-float-parallel"), "--out", tmp_path / "out", *words) != 0
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_inspect_describes_every_fixture_and_goes_on_past_a_broken_model(capsys):
    manifest = json.loads(fixture("manifest.json").read_text())
    names = [case["case"] for case in manifest]
    assert main(["inspect", "expected", *names, "--json", "--model-dir", str(fixture(""))]) == 1
    broken, *entries = map(json.loads, capsys.readouterr().out.splitlines())
    assert broken["model"] == "expected" and "config.json" in broken["error"]
    for case, entry in zip(manifest, entries, strict=True):
        name = case["case"]
        assert (entry["name"], entry["bits"], entry["group_size"]) == (name, case["bits"], case["group_size"])
        assert entry["format"] == case["format"].removesuffix("-no-g_idx")
        assert entry["act_order"] == (name in ("llama-actorder", "llama-sharded"))
        assert entry["mixed"] == (name == "llama-dynamic")
        fits = name.startswith(("llama-sym", "llama-marlin")) or name == "neox-autogptq"
        assert entry["marlin"]["fits"] == fits == (not entry["marlin"]["reasons"]), name


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_inspect_counts_what_transformers_does(tmp_path, capsys, model_type):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(build_model(tmp_path, model_type))
    assert main(["inspect", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert f"Parameters  {model.num_parameters():,}" in text and "Marlin      no" in text
