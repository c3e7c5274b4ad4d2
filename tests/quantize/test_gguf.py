"""`quantize` to a GGUF, with a mix of types or within a size."""

import json
import math
import re

import gguf
import pytest
import torch

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.modules.convert.gguf.plan import plan_file
from halfbyte.modules.convert.gguf.writer import write_gguf
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.quantize.interpreter import run_op, window_ops
from halfbyte.modules.quantize.rounding.ggml_grids import GGML_GRIDS
from halfbyte.modules.quantize.rounding.gptq import round_plainly
from halfbyte.modules.quantize.saved_work import SavedWork
from halfbyte.modules.quantize.targets import GgufTarget
from tests.quantize.conftest import quantize
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_tensors, load, logit_error, logits_of

pytestmark = pytest.mark.slow
TOKENS = list(range(5, 69))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for the K types, and with a head of its own."""
    folder = tmp_path_factory.mktemp("float") / "wide"
    return build_model(folder, hidden_size=256, num_hidden_layers=1, tie_word_embeddings=False)


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def divergence(path, source):
    exact, ours = (logits_of(load(one), TOKENS).log_softmax(-1) for one in (source, path))
    return (exact.exp() * (exact - ours)).sum(-1).mean()


@pytest.mark.parametrize("case", ["gemma3", "granitemoe", "lfm2", "phi3", "qwen3_5", "gpt_neox", "gpt2"])
def test_the_file_holds_the_model_that_calibration_saw(case, text, tmp_path, monkeypatch):
    source = build_model(tmp_path / case, case) if case.startswith("gpt") else shared_path("families") / case
    out, seen, save = tmp_path / "out.gguf", [], SavedWork.save_block
    monkeypatch.setattr(
        SavedWork,
        "save_block",
        lambda work, *given: seen.append((work.tokens(), *given[-2:])) or save(work, *given),
    )
    assert quantize(source, out, "--calibration", text, "--type", "Q4_0", "--windows", 4) == 0
    written, (tokens, *streams) = open_native_checkpoint(out), seen[-1]
    graph = DecoderGraph(written.spec)
    state = {graph.hidden: torch.stack([stream[0] for stream in streams])}
    for op in window_ops(graph.output_ops(written.outputs())):
        run_op(op, state)
    exact, rounded = state[graph.logits]
    # DeltaNet's two small linears are rounded apart from calibration.
    assert logit_error(logits_of(load(out), tokens[0].tolist()), rounded) < logit_error(rounded, exact) / (
        1.5 if case == "qwen3_5" else 10
    )
    assert tensors_of(out)["token_embd.weight"].tensor_type.name in ("Q4_0", "Q6_K", "Q8_0")


def test_more_bits_lose_less_and_a_chosen_mix_beats_the_usual_one(wide, text, tmp_path):
    found = []
    for name in ("Q2_K", "q3_k_m", "IQ4_XS", "Q6_K"):
        assert quantize(wide, tmp_path / f"{name}.gguf", "--calibration", text, "--type", name) == 0
        found.append(divergence(tmp_path / f"{name}.gguf", wide))
    assert found == sorted(found, reverse=True)

    usual, out = tmp_path / "IQ4_XS.gguf", tmp_path / "chosen"
    weights = sum(math.prod(tensor.shape.tolist()) for tensor in tensors_of(usual).values())
    assert (
        quantize(wide, out, "--calibration", text, "--target-bits", 8 * usual.stat().st_size / weights) == 0
    )
    (path,) = out.iterdir()
    assert 0.98 * usual.stat().st_size < path.stat().st_size <= usual.stat().st_size
    assert divergence(path, wide) < found[2]


def test_a_float_gguf_gives_what_its_folder_does(text, tmp_path):
    folder, files = shared_path("families") / "qwen3", [tmp_path / "a.gguf", tmp_path / "b.gguf"]
    for source, out in zip((folder, folder.with_name("qwen3-F16.gguf")), files, strict=True):
        assert quantize(source, out, "--calibration", text, "--type", "Q8_0") == 0
    assert logit_error(*(logits_of(load(path), TOKENS) for path in files)) < 0.03


def test_a_float_ggufs_embeddings_may_be_quantized(wide, text, tmp_path):
    plan, source = plan_file(checkpoint := open_native_checkpoint(wide)), tmp_path / "source.gguf"
    types = {matrix.name: "F16" for matrix in plan.matrices} | {"token_embd.weight": "Q8_0"}
    table = round_plainly(checkpoint.inputs().tokens.float(), GGML_GRIDS["Q8_0"])
    write_gguf(plan, source, types, {checkpoint.token_table: table}, file_type="F16")
    assert quantize(source, tmp_path / "out.gguf", "--calibration", text, "--type", "Q8_0") == 0
    assert divergence(tmp_path / "out.gguf", source) < 0.01


def test_gptqs_flags_make_a_folder_whatever_its_name(llama, text, tmp_path, caplog):
    assert quantize(llama, tmp_path / "out.gguf", "--calibration", text, "--gptq-bits", 4) == 0
    assert "will be a GPTQ folder" in caplog.text
    assert load(tmp_path / "out.gguf").info.format == "gptq"


def test_sizes_beyond_the_largest_types_are_one_job(wide):
    small, other, large, larger = (
        GgufTarget(open_native_checkpoint(wide), "wide", None, bits).job for bits in (5, 6, 12, 20)
    )
    assert small != other != large == larger


def test_what_all_of_the_heads_rows_share_costs_no_bits(wide, text, tmp_path):
    head = open_native_checkpoint(wide).outputs().head.weight
    shifted = build_model(
        tmp_path / "shifted", hidden_size=256, num_hidden_layers=1, tie_word_embeddings=False
    )
    edit_tensors(
        shifted / "model.safetensors", {"lm_head.weight": head + 30 * head.std() * torch.randn(256).half()}
    )
    for source in (wide, shifted):
        assert (
            quantize(source, tmp_path / f"{source.name}.gguf", "--calibration", text, "--type", "Q6_K") == 0
        )
    assert divergence(tmp_path / "shifted.gguf", shifted) < 2 * divergence(tmp_path / "wide.gguf", wide)


def test_rows_that_no_type_divides_stay_in_16_bits(text, tmp_path):
    source = build_model(tmp_path / "float", "mixtral", intermediate_size=48, num_hidden_layers=1)
    assert quantize(source, tmp_path / "out.gguf", "--calibration", text, "--target-bits", 12) == 0
    assert tensors_of(tmp_path / "out.gguf")["blk.0.ffn_down_exps.weight"].tensor_type.name == "F16"
    assert divergence(tmp_path / "out.gguf", source) < 0.01


def test_a_run_that_stops_at_every_step_goes_on_to_the_same_bytes(wide, text, tmp_path, monkeypatch):
    flags, save, stops = ("--calibration", text, "--target-bits", 5), SavedWork._save, []
    assert quantize(wide, tmp_path / "whole.gguf", *flags) == 0

    def stop_once_after_each(work, name, *given):
        save(work, name, *given)
        if "layers" not in name:
            stops.append(name)
            if stops.count(name) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(SavedWork, "_save", stop_once_after_each)
    while quantize(wide, tmp_path / "out.gguf", *flags):
        assert not (tmp_path / "out.gguf").exists() and len(stops) < 20
    assert all(stops.count(name) == 1 for name in ("measured", "choices", "state", "matrix-lm_head"))
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "whole.gguf"]


def test_the_least_size_that_a_refusal_names_is_enough(wide, text, tmp_path, capsys):
    assert quantize(wide, tmp_path / "out.gguf", "--calibration", text, "--target-bits", 1) == 1
    assert not any(tmp_path.iterdir())
    least = re.search(r"give --target-bits (\S+) or more", capsys.readouterr().err)[1]
    assert quantize(wide, tmp_path / "out.gguf", "--calibration", text, "--target-bits", least) == 0
    assert tensors_of(tmp_path / "out.gguf")["blk.0.ffn_up.weight"].tensor_type.name == "Q2_K"


def test_gptq_within_a_size_gives_fused_linears_one_type(llama, text, tmp_path):
    assert (
        quantize(llama, tmp_path / "out", "--calibration", text, "--format", "gptq", "--target-bits", 4) == 0
    )
    assert json.loads((tmp_path / "out/quantize_config.json").read_text())["dynamic"]
    layers = [open_native_checkpoint(tmp_path / "out").layer(index) for index in range(2)]
    weights = [part.weight for layer in layers for block in layer for part in block.linears.values()]
    stored = sum(w.codes.nbytes + w.scales.nbytes + w.zeros.numel() * w.bits / 8 for w in weights)
    assert 3.9 < 8 * stored / sum(math.prod(weight.shape) for weight in weights) <= 4
    for layer in layers:
        query, key, value = (layer.mixer.linears[role].weight for role in ("query", "key", "value"))
        assert query.bits == key.bits == value.bits and torch.equal(
            query.input_groups(), value.input_groups()
        )


def test_the_keys_bias_loses_the_part_that_attention_ignores(text, tmp_path):
    source = build_model(tmp_path / "float", "gpt2", num_hidden_layers=1)
    assert quantize(source, tmp_path / "out.gguf", "--calibration", text, "--type", "Q8_0") == 0
    query, key, value = tensors_of(tmp_path / "out.gguf")["blk.0.attn_qkv.bias"].data.reshape(3, -1)
    assert query.any() and value.any() and not key.any()
