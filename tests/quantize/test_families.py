"""`quantize` and rounding at load, for families with experts, recurrent state or shared KV."""

import json
import re
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.host import GIB
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.families import describe_model
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.head import RoundedHead
from halfbyte.modules.model.lazy_model import open_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from halfbyte.modules.quantize import pipeline
from halfbyte.modules.quantize.interpreter import run_op, window_ops
from halfbyte.modules.quantize.layers import LayerQuantizer
from halfbyte.modules.quantize.saved_work import SavedWork
from halfbyte.modules.quantize.settings import Scheme
from halfbyte.modules.quantize.targets import GptqTarget
from halfbyte.modules.quantize.working_memory import working_bytes
from tests.convert.commands import convert
from tests.loaders.families.models import TOKENS
from tests.loaders.families.test_variants import VARIANTS
from tests.quantize.conftest import contents, quantize
from tests.shared import shared_path
from tests.tiny_models import VOCAB_SIZE, build_model, edit_json, load, logit_error, logits_of

CASES = shared_path("families")
CPU = torch.device("cpu")


def expected_of(case):
    saved = load_file(CASES / f"expected/{case}.safetensors")
    return saved["input_ids"], saved["logits"]


def quantize_windows(checkpoint, windows, scheme, out):
    pipeline.quantize_model(
        checkpoint, windows, GptqTarget(checkpoint, scheme, windows.shape), out, device=CPU
    )


def logits_after(checkpoint, activations):
    graph = DecoderGraph(checkpoint.spec)
    state = {graph.hidden: activations[0, :, : graph.hidden.width]}
    for op in window_ops(graph.output_ops(checkpoint.outputs())):
        run_op(op, state)
    return state[graph.logits]


@pytest.mark.parametrize(
    "case",
    ["gemma2", "gemma4", "gemma4-moe", "gpt_oss", "granitemoe", "lfm2", "phi3", "qwen3_5", "qwen3_next"],
)
@pytest.mark.slow
def test_calibration_sees_both_models_as_they_are(case, tmp_path, monkeypatch):
    """The float one as transformers runs it, and the quantized one as it runs from the folder."""
    source, (tokens, expected), last = CASES / case, expected_of(case), []
    if case == "gpt_oss":
        source = tmp_path / "float"
        assert convert(CASES / case, "--to", "float", "--out", source) == 0
    checkpoint, scheme = open_native_checkpoint(source), Scheme(group_size=32)
    windows = torch.randint(512, (5, len(tokens)), generator=torch.Generator().manual_seed(0))
    save = SavedWork.save_block
    monkeypatch.setattr(SavedWork, "save_block", lambda *given: last.append(given[-2:]) or save(*given))
    quantize_windows(checkpoint, torch.cat([tokens[None], windows]), scheme, tmp_path / "out")

    options = {"context_size": len(tokens), "threads": 1}
    exact, rounded = (logits_after(checkpoint, one) for one in last[-1])
    model, nearest = load(tmp_path / "out", **options), load(source, bits=4, group_size=32, **options)
    ours, theirs = (logits_of(one, tokens.tolist()) for one in (model, nearest))
    assert model.info.format == "gptq"
    assert logit_error(exact, expected) < 1e-4
    assert logit_error(ours, rounded) < logit_error(rounded, expected) / 10  # its KV cache has 16 bits
    assert (ours - expected).norm() < (theirs - expected).norm()


@pytest.mark.parametrize("variant", ["glm4", "glm4_moe-groups", "lfm2_moe", "ministral3"])
@pytest.mark.slow
def test_calibration_beats_rounding_to_nearest_on_other_text(variant, tmp_path):
    model_type, config = VARIANTS[variant]
    source, out = build_model(tmp_path / "source", model_type, **config), tmp_path / "out"
    windows = torch.randint(5, VOCAB_SIZE, (40, 64), generator=torch.Generator().manual_seed(1))
    scheme = Scheme(group_size=32, symmetric=False)
    quantize_windows(open_native_checkpoint(source), windows, scheme, out)
    exact, ours, nearest = (
        logits_of(model, TOKENS) for model in (load(source), load(out), load(source, bits=4, group_size=32))
    )
    assert (ours - exact).norm() < (nearest - exact).norm()


@pytest.mark.slow
def test_a_hybrid_writes_its_own_text_and_keeps_its_routers_float(tmp_path):
    source, out = CASES / "qwen3_5_moe", tmp_path / "out"
    assert quantize(source, out) == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    floats = [name for name in before if re.search(r"(mlp\.gate|expert_gate|in_proj_[ab])\.weight", name)]
    assert floats and all(torch.equal(before[name], after[name]) for name in floats)
    assert "model.layers.0.mlp.experts.7.down_proj.qweight" in after
    skipped = json.loads((out / "quantize_config.json").read_text())["dynamic"]
    modules = {name.rpartition(".")[0] for name in after}
    matched = {module for module in modules if any(re.match(key[2:], module) for key in skipped)}
    assert matched == {name.removesuffix(".weight") for name in floats}


@pytest.mark.slow
def test_a_run_goes_on_with_the_keys_that_later_layers_borrow(text, tmp_path, monkeypatch):
    source, flags, original = CASES / "gemma4", ("--calibration", text), LayerQuantizer.quantize
    assert quantize(source, tmp_path / "whole", *flags) == 0
    started = []

    def stop_before_each_once(self, index, *others):
        started.append(index)
        if index and started.count(index) == 1:
            raise KeyboardInterrupt
        return original(self, index, *others)

    monkeypatch.setattr(LayerQuantizer, "quantize", stop_before_each_once)
    assert [bool(quantize(source, tmp_path / "out", *flags)) for _ in range(5)] == [True] * 4 + [False]
    assert started == [0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_the_memory_check_counts_a_whole_layer_of_experts(tmp_path):
    folder = shutil.copytree(CASES / "qwen3_moe", tmp_path / "model")
    checkpoint = open_native_checkpoint(folder)
    edit_json(folder / "config.json", ["num_local_experts"], hidden_size=2048, num_experts=512)
    edit_json(folder / "config.json", moe_intermediate_size=512)
    checkpoint.spec = describe_model(Config.read(folder / "config.json"), "model").spec
    stored = 2 * 512 * 3 * 512 * 2048
    for on_cpu in (True, False):
        assert 1.25 * stored < working_bytes(checkpoint, 4, (2, 512), on_cpu) < 1.25 * stored + GIB
    # Gradients need a whole window's activations at once.
    assert (
        working_bytes(checkpoint, 4, (1, 16384), True) > working_bytes(checkpoint, 4, (32, 512), True) + GIB
    )


def test_no_layer_is_still_held_when_the_next_is_read(text, tmp_path, monkeypatch):
    held, alive, read, save = [], [], NativeCheckpoint.layer, SavedWork.save_block

    def layer(checkpoint, index):
        alive.append(sum(one() is not None for one in held))
        weights = read(checkpoint, index)
        held.append(weakref.ref(weights.feed_forward.linears["expert_down.0"].weight))
        return weights

    def save_block(work, index, weights, *streams):
        held.extend(weakref.ref(weight.codes) for weight in weights.values())
        save(work, index, weights, *streams)

    monkeypatch.setattr(NativeCheckpoint, "layer", layer)
    monkeypatch.setattr(SavedWork, "save_block", save_block)
    assert quantize(shared_path("families") / "mixtral", tmp_path / "out", "--calibration", text) == 0
    assert len(alive) >= 6 and not any(alive)


def test_mxfp4_is_not_quantized_again(tmp_path, capsys):
    assert quantize(CASES / "gpt_oss", tmp_path / "out") == 1
    assert "already quantized" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize("bits", [4, 8])
def test_bits_at_load_round_the_floats_beside_mxfp4_experts(bits):
    plan = plan_load(LoadOptions(model=str(CASES / "gpt_oss"), model_dir=CASES, bits=bits))
    attention, experts = open_model(plan.model, [CASES]).weights().layer(0)
    assert all(bits <= part.weight.bits <= bits + 2 for part in attention.linears.values())
    assert all(part.weight.table is not None for part in experts.linears.values())
    assert not isinstance(experts.small_linears["router"].weight, QuantizedWeight)


@pytest.mark.parametrize("case", ["gemma2", "granitemoe"])
def test_a_rounded_head_with_a_mean_keeps_the_logits_cap_and_scale(case):
    checkpoint = open_native_checkpoint(CASES / case)
    head = checkpoint.outputs().head.weight
    shifted = (head.float() + 3 * head.float().std()).half()
    checkpoint.outputs = lambda read=checkpoint.outputs: read(shifted)
    assert RoundedHead(checkpoint).outputs().head_mean is not None
    exact, rounded = (
        DeviceRunner(DecoderGraph(checkpoint.spec), weights, ReferenceBackend(), Limits(8, 32, 1)).forward(
            Batch.of([Span(list(range(8)), 0, [0], 8)])
        )
        for weights in (checkpoint, RoundedHead(checkpoint))
    )
    assert 0 < logit_error(rounded, exact) < 0.02
