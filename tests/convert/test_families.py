"""convert and inspect, for families with experts, recurrent state or towers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.modules.cli.main import main
from halfbyte.modules.convert import writer
from tests.convert.commands import convert
from tests.gguf_writer import Contents, encode
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_tensors, load, logit_error, logits_of

CASES = shared_path("families")
TOKENS = list(range(5, 45))
GGUFS = ["gemma3", "gemma4", "gemma4-moe", "gpt_oss", "granitemoe", "lfm2", "mixtral", "phi3", "qwen3_next"]


def transformers_logits(folder, tokens):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.as_tensor(tokens)[None]).logits[0]


def as_gptq(source, out, group_size=32, symmetric=False):
    """Rounds to nearest, which is quicker than `quantize` and writes the same tensors."""
    model, weights = open_native_checkpoint(source), {}
    for linear in model.block_linears():
        weight = round_to_nearest(model.projection(linear).weight, 4, group_size)
        zeros = torch.full_like(weight.zeros, 8) if symmetric else weight.zeros
        weights[linear.name] = weight.with_tensors({"zeros": zeros})
    out.mkdir()
    writer.write_quantized(model, out, "gptq", replacements=weights)
    return out


@pytest.mark.parametrize(
    "name", [*(f"{case}-F16.gguf" for case in GGUFS), "qwen3_5-wide-Q4_K_M.gguf", "gpt_oss"]
)
@pytest.mark.slow
def test_transformers_gets_the_expected_logits_from_the_floats(tmp_path, name):
    saved = load_file(CASES / f"expected/{name.removesuffix('.gguf').removesuffix('-F16')}.safetensors")
    assert convert(CASES / name, "--to", "float", "--out", tmp_path / "out") == 0
    assert logit_error(transformers_logits(tmp_path / "out", saved["input_ids"]), saved["logits"]) < 1e-4
    model = load(tmp_path / "out", context_size=len(saved["input_ids"]), threads=1)
    assert logit_error(logits_of(model, saved["input_ids"].tolist()), saved["logits"]) < 5e-3


@pytest.mark.parametrize("case", ["gemma4", "gemma4-moe", "granitemoe", "qwen3_5", "qwen3_next"])
def test_a_float_folder_keeps_every_tensor(tmp_path, case):
    assert convert(CASES / case, "--to", "float", "--out", tmp_path / "out") == 0
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", CASES / case))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoe", "glm4_moe", "lfm2_moe"])
@pytest.mark.slow
def test_gptq_experts_become_floats_that_transformers_reads(tmp_path, model_type):
    gptq = as_gptq(build_model(tmp_path / "source", model_type), tmp_path / "gptq")
    assert convert(gptq, "--to", "float", "--dtype", "fp32", "--out", tmp_path / "out") == 0
    errors = (transformers_logits(tmp_path / "out", TOKENS) - logits_of(load(gptq), TOKENS)).abs().amax(1)
    assert errors.median() < 5e-3  # a near tie between experts may go either way


@pytest.mark.slow
def test_experts_go_to_marlin_and_back_unchanged(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4, "num_hidden_layers": 1}
    gptq = as_gptq(build_model(tmp_path / "source", "granitemoe", **sizes), tmp_path / "gptq", 128, True)
    assert convert(gptq, "--to", "marlin", "--out", tmp_path / "marlin") == 0
    assert convert(tmp_path / "marlin", "--to", "gptq", "--out", tmp_path / "back") == 0
    for name in ("marlin", "back"):
        assert torch.equal(logits_of(load(tmp_path / name), TOKENS), logits_of(load(gptq), TOKENS))


def test_towers_and_float32_gates_reach_a_gptq_folder_as_they_are(tmp_path):
    source = shutil.copytree(CASES / "qwen3_5", tmp_path / "source", copy_function=shutil.copyfile)
    kept = {
        "model.visual.limit": torch.tensor(torch.inf),
        "model.language_model.layers.0.linear_attn.A_log": torch.rand(4) / 3,
    }
    edit_tensors(source / "model.safetensors", kept)
    (source / "preprocessor_config.json").write_text("{}")
    out = as_gptq(source, tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    names = [name for name in before if name in kept or name.startswith(("model.visual.", "mtp."))]
    torch.testing.assert_close(
        *({name: one[name] for name in names} for one in (before, after)), rtol=0, atol=0
    )
    assert (out / "preprocessor_config.json").exists()
    skipped = json.loads((out / "quantize_config.json").read_text())["dynamic"]
    assert {r"-:model\.visual\.", r"-:mtp\."} <= skipped.keys()


def test_a_quantized_table_is_never_held_wider_than_it_is_written(tmp_path, monkeypatch):
    contents, made, dequantized = Contents.read(CASES / "gemma4-F16.gguf"), [], writer.dequantized
    name = "per_layer_token_embd.weight"
    contents.tensors[name] = table = encode(contents.tensors[name].decode(), "Q8_0")
    monkeypatch.setattr(writer, "dequantized", lambda *given: made.append(dequantized(*given)) or made[-1])
    source = contents.write(tmp_path / "model.gguf")
    assert convert(source, "--to", "float", "--dtype", "fp16", "--out", tmp_path / "out") == 0
    assert [one.dtype for one in made] == [torch.float16]
    written = load_file(tmp_path / "out/model.safetensors")["model.embed_tokens_per_layer.weight"]
    assert torch.equal(written, torch.from_numpy(table.decode()).half())


def test_a_ggufs_draft_layers_are_not_dropped_in_silence(tmp_path, caplog):
    assert convert(CASES / "qwen3_5-F16.gguf", "--to", "float", "--out", tmp_path / "out") == 0
    assert "Only the text decoder is written" in caplog.text


@pytest.mark.parametrize(
    ("case", "to", "message"),
    [
        ("gpt_oss", "gptq", "is MXFP4, which --to gptq would have to quantize again"),
        ("gpt_oss", "marlin", "is MXFP4, which --to marlin would have to quantize again"),
        ("mixtral", "fastertransformer", "is for GPT-NeoX alone"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, capsys, case, to, message):
    assert convert(CASES / case, "--to", to, "--out", tmp_path / "out") == 1
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_inspect_tells_of_experts_windows_and_state(capsys):
    names = ("gpt_oss", "gpt_oss-F16.gguf", "qwen3_5", "qwen3")
    assert main(["inspect", *(str(CASES / name) for name in names), "--json"]) == 0
    folder, gguf, hybrid, plain = map(json.loads, capsys.readouterr().out.splitlines())
    for found in (folder, gguf):
        assert found["experts"] == {"count": 8, "chosen": 2, "layers": 2}
        assert (found["windows"], found["state"], found["mixed"]) == ({"tokens": 16, "layers": 1}, None, True)
        assert found["parameters"] - found["active_parameters"] == 2 * 6 * 3 * 64 * 64
    assert (folder["format"], folder["symmetric"]) == ("mxfp4", None)
    assert folder["parameters"] == gguf["parameters"] and "MXFP4" in folder["marlin"]["reasons"][0]

    sizes = {name: t.numel() for name, t in load_file(CASES / "qwen3_5/model.safetensors").items()}
    assert hybrid["parameters"] == sum(sizes.values())
    assert hybrid["active_parameters"] == sum(
        size for name, size in sizes.items() if "language_model" in name
    )
    layers = sum(name.endswith("A_log") for name in sizes)
    assert hybrid["state"] == {"size_bytes": layers * 4 * (128 * 3 + 4 * 16 * 16), "layers": layers}
    assert plain["active_parameters"] == plain["parameters"] and plain["experts"] is plain["windows"] is None

    assert main(["inspect", str(CASES / "gpt_oss")]) == 0
    text = capsys.readouterr().out
    assert "Experts     2 chosen from 8, in 2 of 2 layers\nWindow      16 tokens, in 1 of 2 layers" in text
