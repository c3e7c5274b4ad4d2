"""Quantized GGUFs: from weights that stand in for a float model's, and exactly from GPTQ and its kin."""

import gguf
import pytest
import torch

from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.formats.ggml.decoder import decoder_of
from halfbyte.loaders.ggml_types import TYPES_BY_NAME
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.modules.convert.gguf.mixes import FILE_TYPES, mix
from halfbyte.modules.convert.gguf.writer import write_gguf
from tests.convert.commands import convert
from tests.convert.gguf_files.models import assert_same_logits, plan_of
from tests.loaders.test_ggml import lazy
from tests.shared import shared_path

pytestmark = pytest.mark.slow


def rounded_to_q8_0(plan):
    """Each matrix as the `gguf` package rounds it, with the file's order of columns."""
    checkpoint, weights = plan.checkpoint, {}
    for matrix in plan.matrices:
        for linear in matrix.linears:
            floats = (checkpoint.linears.get(linear) or checkpoint.tables[linear]).read().float()
            floats = floats if matrix.columns is None else floats[:, matrix.columns]
            stored = gguf.quantize(floats.contiguous().numpy(), gguf.GGMLQuantizationType.Q8_0)
            weights[linear.name] = decoder_of(TYPES_BY_NAME["Q8_0"]).read(lazy(stored, "Q8_0"))
    return weights


@pytest.mark.parametrize(
    "case",
    ["llama-tied", "gpt_neox-tied", "gpt2", "granitemoe", "qwen3_5_text", "qwen3_next", "gemma4-experts"],
)
def test_replacements_land_where_the_floats_do(folder_of, tmp_path, out, case):
    plan, floats = plan_of(folder_of(case)), tmp_path / "floats.gguf"
    names = [linear.name for matrix in plan.matrices for linear in matrix.linears]
    assert len(names) == len(set(names))
    for path, types, weights in (
        (floats, dict.fromkeys((matrix.name for matrix in plan.matrices), "F16"), {}),
        (out, mix(plan, "Q8_0"), rounded_to_q8_0(plan)),
    ):
        write_gguf(plan, path, types, weights, file_type=types["token_embd.weight"])
        assert path.stat().st_size == plan.size(types)
    quantized = {name for matrix in plan.matrices for name in matrix.tensors}
    for own, plain in zip(gguf.GGUFReader(out).tensors, gguf.GGUFReader(floats).tensors, strict=True):
        assert (own.tensor_type.name == "Q8_0") == (own.name in quantized)
        assert own.data.tobytes() == gguf.quantize(plain.data.astype("float32"), own.tensor_type).tobytes()


def test_floats_stand_in_for_norms_biases_and_matrices(folder_of, out):
    names = {
        "gemma3_text": ["model.layers.0.self_attn.q_norm.weight", "model.layers.1.mlp.up_proj"],
        "llama": ["model.layers.1.self_attn.k_proj.bias", "model.layers.0.self_attn.q_proj"],
    }
    for case, (vector, linear) in names.items():
        plan = plan_of(folder_of(case))
        weights = {
            name: torch.randn(plan.checkpoint.store[key].shape)
            for name, key in ((vector, vector), (linear, f"{linear}.weight"))
        }
        write_gguf(plan, out, dict.fromkeys(mix(plan, "Q8_0"), "F32"), weights, file_type="F32")
        written = open_checkpoint(out).store
        torch.testing.assert_close(written[vector].read(), weights[vector])
        assert torch.equal(written[f"{linear}.weight"].read(), weights[linear])


def test_types_that_cannot_be_written_are_refused(folder_of, out):
    plan = plan_of(folder_of("llama"))
    with pytest.raises(ValueError, match="was not quantized"):
        write_gguf(plan, out, mix(plan, "Q4_0"), {}, file_type="Q4_0")
    with pytest.raises(ValueError, match="128 inputs"):
        plan.size(dict.fromkeys(mix(plan, "Q4_0"), "Q4_K"))


def test_a_mix_is_that_of_llama_quantizes_file_and_no_larger():
    plan = plan_of(shared_path("gguf/llama-F16.gguf"))
    for file_type in FILE_TYPES:
        own, types = read_header(shared_path(f"gguf/llama-{file_type}.gguf")), mix(plan, file_type)
        assert plan.tensor_types(types) == {name: entry.type for name, entry in own.tensors.items()}
        assert plan.size(types) <= own.file_bytes


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("llama-marlin-channel", {"Q4_0"}),
        ("llama-awq", {"Q5_0"}),
        ("llama-autogptq-b3", {"Q4_0"}),
        ("llama-dynamic", {"Q4_0", "Q8_0"}),
        ("neox-autogptq", {"Q4_0"}),
    ],
)
def test_gptq_and_its_kin_keep_every_weight(out, caplog, name, types):
    folder = shared_path(f"checkpoints/{name}")
    assert convert(folder, "--to", "gguf", "--out", out) == 0
    assert {entry.type.name for entry in read_header(out).tensors.values() if entry.type.quantized} == types
    source, written = open_checkpoint(folder), open_checkpoint(out)
    for linear in source.block_linears():
        if source.linears[linear].group_size:
            assert torch.equal(*(model.linears[linear].read().dequantize() for model in (source, written)))
    if source.spec.family == "gptneox":  # its linears have biases
        assert_same_logits(out, folder)
    assert ("holds them exactly in" in caplog.text) == name.endswith(("awq", "b3"))


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("checkpoints/llama-sharded", "has act-order"),
        ("checkpoints/llama-autogptq-b8", "has asymmetric 8-bit weights"),
        ("checkpoints/llama-legacy", "scales of model.layers.0"),
        ("gguf/llama-Q4_K_M.gguf", "is GGUF Q4_K_M already"),
    ],
)
def test_what_is_not_exact_is_refused(out, capsys, path, reason):
    source = shared_path(path)
    assert convert(source, "--to", "gguf", "--out", out) == 1
    error = capsys.readouterr().err
    assert reason in error and "--dtype fp16" in error and not list(out.parent.iterdir())


def test_dtype_writes_floats_of_what_is_not_exact(out):
    source = shared_path("checkpoints/llama-sharded")
    assert convert(source, "--to", "gguf", "--out", out, "--dtype", "fp32") == 0
    own, written = (open_checkpoint(each) for each in (source, out))
    linear = own.block_linears()[0]
    assert torch.equal(written.linears[linear].read(), own.linears[linear].read().dequantize())
