"""`quantize` from the command line to a folder that loads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.cli.main import main
from halfbyte.modules.quantize.layers import LayerQuantizer, embed
from tests.quantize.conftest import contents, quantize, usual_forms
from tests.tiny_models import build_model, edit_tensors, load, logits_of

FAMILIES = [
    ("mistral", {"sliding_window": 8}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("opt", {}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    ("gpt_neox", {}),
    ("gptj", {}),
    ("gpt2", {}),
]


def sample_tokens(folder, text):
    return load_tokenizer(folder).encode(text.read_text())[-128:]


def error_of(model, folder, text):
    tokens = sample_tokens(folder, text)
    expected = logits_of(load(folder), tokens)
    return (logits_of(model, tokens) - expected).norm() / expected.norm()


@pytest.mark.parametrize(("model_type", "config"), FAMILIES)
@pytest.mark.slow
def test_every_family_beats_rounding_to_nearest(tmp_path, text, model_type, config):
    source = build_model(tmp_path / "float", model_type, **config)
    assert quantize(source, tmp_path / "out", "--calibration", text, "--window", 128, "--windows", 16) == 0
    result = load(tmp_path / "out")
    assert (result.info.format, result.info.bits, result.info.group_size) == ("gptq", 4, 128)
    assert error_of(result, source, text) < 0.8 * error_of(load(source, bits=4, group_size=128), source, text)

    # Calibration saw what transformers computes.
    checkpoint, tokens = open_native_checkpoint(source), torch.tensor(sample_tokens(source, text)).view(4, 32)
    entering = embed(checkpoint, tokens)
    quantizer = LayerQuantizer(checkpoint, usual_forms(checkpoint), torch.device("cpu"), entering, entering)
    shares = []
    quantizer.quantize(0, shares.append, {})
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = reference(tokens, output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(quantizer.activations()[0], expected, atol=1e-4, rtol=1e-4)
    assert shares == [step / 8 for step in range(1, 9)]  # two passes through each of four linears


@pytest.mark.parametrize(
    ("flags", "stated", "share_of_nearest"),
    [
        ("--gptq-bits 2 --groupsize 16", {"bits": 2, "group_size": 16, "sym": True, "desc_act": True}, 0.8),
        (
            "--gptq-bits 3 --groupsize 32 --no-sym --no-act-order",
            {"bits": 3, "sym": False, "desc_act": False, "checkpoint_format": "gptq_v2"},
            0.8,
        ),
        ("--groupsize 64 --static-groups", {"bits": 4, "static_groups": True, "desc_act": False}, 0.8),
        # Much of this one's error is the native kernels' 8-bit activations, which both models have.
        ("--gptq-bits 8 --groupsize -1", {"bits": 8, "group_size": -1}, 1),
    ],
)
def test_flags_reach_the_folder(llama, text, tmp_path, flags, stated, share_of_nearest):
    calibration = ("--calibration", text, "--window", 128, "--windows", 16)
    assert quantize(llama, tmp_path / "out", *calibration, *flags.split()) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config.items() >= {"quant_method": "gptq", "checkpoint_format": "gptq", **stated}.items()
    for kernels in ("reference", "auto"):
        nearest = error_of(
            load(llama, kernels, bits=config["bits"], group_size=config["group_size"]), llama, text
        )
        assert error_of(load(tmp_path / "out", kernels), llama, text) < share_of_nearest * nearest


@pytest.mark.slow
def test_marlin_holds_the_same_weights_as_gptq(text, tmp_path):
    source = build_model(tmp_path / "float", hidden_size=256, num_key_value_heads=4, num_hidden_layers=1)
    assert quantize(source, tmp_path / "marlin", "--calibration", text, "--format", "marlin") == 0
    assert quantize(source, tmp_path / "gptq", "--calibration", text, "--static-groups") == 0
    marlin, gptq = load(tmp_path / "marlin"), load(tmp_path / "gptq")
    assert marlin.info.format == "marlin"
    assert torch.equal(logits_of(marlin, [1, 5, 9]), logits_of(gptq, [1, 5, 9]))


def test_only_the_blocks_matrices_change_and_only_force_overwrites(llama, tmp_path, capsys):
    source, out = contents(llama), tmp_path / "out"
    assert quantize(llama, out) == 0
    before, after = load_file(llama / "model.safetensors"), load_file(out / "model.safetensors")
    assert all(torch.equal(after[name], before[name]) for name in before if "_proj" not in name)
    first = contents(out)

    assert quantize(llama, out, "--gptq-bits", 8) == 1
    assert "--force" in capsys.readouterr().err
    assert quantize(out, tmp_path / "twice") == 1
    assert "already quantized" in capsys.readouterr().err
    assert quantize(llama, llama, "--force") == 1
    assert "would change the source" in capsys.readouterr().err
    assert contents(out) == first

    assert quantize(llama, out, "--gptq-bits", 8, "--force") == 0
    assert load(out).info.bits == 8
    assert contents(llama) == source
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--calibration wikitext", "not a file"),
        ("--window 513", "longer than the model's context"),
        ("--groupsize 0", "invalid choice"),
        ("--format marlin --gptq-bits 3", "3 bits, not 4"),
        ("--format marlin --no-sym", "asymmetric"),
        ("--type Q4_K_M --gptq-bits 4", "not --gptq-bits"),
        ("--format gguf --no-sym", "not --sym or --no-sym"),
        ("--format gptq --type Q8_0", "--type is for --format gguf"),
        ("--type Q7", "invalid choice"),
        ("--target-bits 4 --type Q8_0", "drop it or --type"),
        ("--target-bits 4 --groupsize 32", "drop it or --groupsize"),
        ("--target-bits 4 --format marlin", "Marlin has one type"),
        ("--target-bits nan", "from 1 to 32"),
        ("--target-bits 2 --format gptq", "give --target-bits 2.15 or more"),
        ("--type Q8_0 --windows 100000000", "lower --windows"),
        ("--windows 100000000", "lower --windows"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(llama, tmp_path, capsys, flags, message):
    assert quantize(llama, tmp_path / "out", *flags.split())
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_fastertransformer_export_needs_only_a_tokenizer_in_it(text, tmp_path, capsys):
    source, export = build_model(tmp_path / "float", "gpt_neox", num_hidden_layers=1), tmp_path / "export"
    assert main(["convert", "-i", str(source), "-o", str(export), "-p", "1"]) == 0
    assert quantize(export, tmp_path / "out", "--calibration", text) == 1
    error = capsys.readouterr().err
    assert "no tokenizer" in error and "--tokenizer" not in error  # a flag that this command lacks
    for path in source.glob("tokenizer*"):
        shutil.copy(path, export / "1-gpu")
    assert quantize(export, tmp_path / "out", "--calibration", text) == 0
    assert error_of(load(tmp_path / "out"), source, text) < error_of(load(source, bits=4), source, text)


def test_damaged_weights_leave_nothing(llama, text, tmp_path, capsys):
    source = shutil.copytree(llama, tmp_path / "float")
    damage = {"model.layers.1.mlp.down_proj.weight": torch.full((128, 256), torch.nan).half()}
    edit_tensors(source / "model.safetensors", damage)
    assert quantize(source, tmp_path / "out", "--calibration", text) == 1
    assert "finite" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_progress_runs_from_nothing_to_all(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HALFBYTE_PROGRESS", "json")
    assert quantize(llama, tmp_path / "out") == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    for task in ("Writing calibration text", "Measuring each matrix's effect", "Quantizing", "Writing"):
        first, *_, last = (line for line in lines if line["task"] == task)
        assert (first["done"], last["done"]) == (0, last["total"])


def test_perplexity_against_matches_torch(llama, text, capsys):
    flags = ["--text", text, "--window", 64, "--windows", 1, "--kernels", "reference", "--json"]
    assert main(["perplexity", *map(str, [llama, "--gptq-bits", 4, "--against", llama, *flags])]) == 0
    result = json.loads(capsys.readouterr().out)
    tokens = load_tokenizer(llama).encode(text.read_text())[:64]
    ours, theirs = (logits_of(load(llama, bits=bits), tokens)[32:-1] for bits in (4, None))
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=logits) for logits in (theirs, ours))
    )
    losses = [
        torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[33:])) for logits in (ours, theirs)
    ]
    assert result["kl_divergence"] == pytest.approx(divergence.mean().item(), rel=1e-3)
    assert result["top_token_agreement"] == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean())
    assert result["perplexity_ratio"] == pytest.approx((losses[0] - losses[1]).exp().item(), rel=1e-4)


def test_perplexity_against_needs_the_same_tokenizer(llama, text, tmp_path, capsys):
    other = build_model(tmp_path / "other", tokenizer="sentencepiece")
    assert main(["perplexity", str(llama), "--text", str(text), "--against", str(other)]) == 2
    assert "different tokenizers" in capsys.readouterr().err
