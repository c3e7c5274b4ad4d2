"""convert, quantize and inspect, given a GGUF."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from halfbyte.modules.cli.main import main
from tests.convert.commands import convert, snapshot
from tests.gguf_writer import from_folder, tiny_llama
from tests.model.test_gguf_weights import MIXED, as_floats
from tests.scale.steps import TOKENS
from tests.tiny_models import build_model, load, logit_error, logits_of


def transformers_logits(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_gets_the_same_logits_tokens_and_template_from_the_floats(tmp_path, tied):
    from transformers import AutoTokenizer

    contents = tiny_llama(MIXED, tied=tied)
    for name in ("attn_v", "ffn_up"):
        contents.tensors[f"blk.0.{name}.scale"] = np.float32([0.3])
    path, out = contents.write(tmp_path / "a.gguf"), tmp_path / "a-float"
    assert convert(path, "--to", "float", "--model-dir", tmp_path) == 0
    written, model = load_file(out / "model.safetensors"), load(path)
    expected = as_floats(contents).tensors
    for ours, theirs in (("embed_tokens", "token_embd"), ("layers.0.mlp.up_proj", "blk.0.ffn_up")):
        assert np.array_equal(written[f"model.{ours}.weight"], expected[f"{theirs}.weight"])
    assert ("lm_head.weight" in written) != tied
    assert logit_error(transformers_logits(out), logits_of(model, TOKENS)) < 2e-3

    tokenizer, text = AutoTokenizer.from_pretrained(out), "hello world, 遐<|im_end|>"
    assert tokenizer.encode(text) == model.tokenizer.encode(text)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], tokenize=False)
    assert chat == "<s><|im_start|>user\nhello<|im_end|>\n"


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen2", "qwen3"])
@pytest.mark.slow
def test_each_family_converts_to_floats(tmp_path, kind):
    path = from_folder(build_model(tmp_path / kind, kind), "Q8_0").write(tmp_path / "a.gguf")
    assert convert(path, "--to", "float", "--out", tmp_path / "out") == 0
    assert logit_error(transformers_logits(tmp_path / "out"), logits_of(load(path), TOKENS)) < 2e-3


def test_a_float_file_gives_back_its_folders_tensors(tmp_path):
    folder = build_model(tmp_path / "llama")
    assert (
        convert(from_folder(folder).write(tmp_path / "a.gguf"), "--to", "float", "--out", tmp_path / "out")
        == 0
    )
    ours, theirs = (load_file(one / "model.safetensors") for one in (tmp_path / "out", folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_a_quantized_file_exports_what_its_floats_do(tmp_path):
    contents = from_folder(build_model(tmp_path / "neox", "gpt_neox"), {"attn_output": "F32", "": "Q5_0"})
    contents.tensors["blk.0.attn_output.scale"] = np.float32([0.3])
    for path in (contents.write(tmp_path / "a.gguf"), as_floats(contents).write(tmp_path / "b.gguf")):
        assert convert(path, "--to", "fastertransformer", "-p", 1, "--out", path.with_suffix("")) == 0
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["convert", "--to", "gptq"], "a is GGUF Q4_K_M, which --to gptq would have to quantize again"),
        (["convert", "--to", "marlin"], "a is GGUF Q4_K_M, which --to marlin would have to quantize again"),
        (["quantize"], "a is already quantized (GGUF Q4_K_M); give the unquantized model"),
    ],
)
def test_nothing_is_quantized_twice(tmp_path, capsys, words, message):
    path = tiny_llama("Q4_K").write(tmp_path / "a.gguf")
    assert main([*words, str(path), "--out", str(tmp_path / "out")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and list(tmp_path.iterdir()) == [path]


def test_quantize_names_a_file_with_no_tokenizer_and_not_its_folder(tmp_path, capsys):
    contents = tiny_llama(width=64)
    contents.metadata = {key: value for key, value in contents.metadata.items() if "tokenizer" not in key}
    path = contents.write(tmp_path / "a.gguf")
    assert main(["quantize", str(path), "--out", str(tmp_path / "out")]) == 1
    assert f"{path} has no tokenizer; quantize the original model" in capsys.readouterr().err


@pytest.mark.slow
def test_a_float_file_is_quantized_as_its_folder_is(tmp_path):
    folder = build_model(tmp_path / "llama")
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(300))))
    flags = ["--calibration", str(tmp_path / "text.txt"), "--windows", "4", "--window", "32", "--cpu"]
    for source, out in ((folder, "a"), (from_folder(folder).write(tmp_path / "llama.gguf"), "b")):
        assert main(["quantize", str(source), "--out", str(tmp_path / out), *flags]) == 0
    expected, actual = (logits_of(load(tmp_path / out), TOKENS) for out in "ab")
    assert logit_error(actual, expected) < logit_error(logits_of(load(folder), TOKENS), expected) / 2


def test_inspect_counts_each_types_tensors_and_bytes(tmp_path, capsys):
    contents = tiny_llama({"token_embd": "Q6_K", "attn_v": "Q6_K", "": "Q4_K"}, layers=2, tied=True)
    path = contents.write(tmp_path / "a.gguf", shards=2)
    assert main(["inspect", str(path), "--json"]) == 0
    found, table = json.loads(capsys.readouterr().out), len(contents.tensors["token_embd.weight"].data)
    assert found["tensor_types"] == [
        {"type": "Q4_K", "tensors": 12, "size_bytes": 2 * (5 * 256 + 128) * 144},
        {"type": "Q6_K", "tensors": 3, "size_bytes": (table + 2 * 128) * 210},
        {"type": "F32", "tensors": 5, "size_bytes": 5 * 256 * 4},
    ]
    expected = {
        "version": 1,
        "format": "gguf",
        "file_type": "Q4_K_M",
        "bits": 4,
        "group_size": 32,
        "mixed": True,
    }
    assert expected.items() <= found.items() and not found["marlin"]["fits"]
    assert found["parameters"] == 256 * (table + 2 * 6 * 256 + 5)
    assert found["weights_bytes"] == 2 * (5 * 256 + 128) * 148 + (table + 2 * 128) * 210

    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    bits = 8 * sum(one["size_bytes"] for one in found["tensor_types"]) / found["parameters"]
    assert f"File type   Q4_K_M, {bits:.2f} bits a weight" in text
    assert "MiB in 12 tensors\n            Q6_K" in text
