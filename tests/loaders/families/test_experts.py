"""Experts in each arrangement and format that folders hold them in."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.loaders.tensors import TensorStore
from halfbyte.modules.model.rounding.readers import RoundedModel
from tests.loaders.families.models import assert_runs_natively, tensors_of, transformers_logits
from tests.loaders.gptq_files import pack
from tests.loaders.test_formats import awq_tensors
from tests.shared import shared_path
from tests.tiny_models import GEMMA4_EXPERTS, build_model, edit_json, edit_tensors, load

pytestmark = pytest.mark.slow


def save_as_held(folder):
    """Rewrites a folder with the names that transformers 5 uses in memory, where experts are stacked."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss", "lfm2_moe", "qwen3_5_moe_text"])
def test_stacked_experts_match_transformers(tmp_path, model_type):
    folder = build_model(tmp_path, model_type)
    expected = transformers_logits(folder)
    save_as_held(folder)
    assert_runs_natively(folder, expected)


@pytest.mark.parametrize("inner", [64, 128])  # each makes one of the two stacks square
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_transposed_stacks_are_known_by_their_shapes(tmp_path, inner, file):
    folder = build_model(tmp_path, "qwen3_moe", moe_intermediate_size=inner)
    expected = transformers_logits(folder)
    save_as_held(folder)
    tensors = {name: one.mT if one.ndim == 3 else one for name, one in tensors_of(folder).items()}
    (folder / "model.safetensors").unlink()
    if file.endswith(".bin"):
        torch.save(tensors, folder / file)  # keeps the strides, so that no expert lies whole in the file
    else:
        save_file({name: one.contiguous() for name, one in tensors.items()}, folder / file)
    assert_runs_natively(folder, expected)


@pytest.mark.parametrize(
    ("model_type", "config", "held", "module"),
    [
        ("mixtral", {}, "mlp.experts", "block_sparse_moe.experts"),
        ("gemma4_text", GEMMA4_EXPERTS, "experts", "experts"),
        ("gemma4_text", GEMMA4_EXPERTS, "experts", "moe.experts"),
    ],
)
def test_experts_may_lie_apart_as_quantizers_leave_them(tmp_path, model_type, config, held, module):
    folder = build_model(tmp_path, model_type, **config)
    expected = transformers_logits(folder)
    save_as_held(folder)
    tensors = tensors_of(folder)
    for layer in ("model.layers.0", "model.layers.1"):
        gate_up, down = (tensors.pop(f"{layer}.{held}.{stack}_proj") for stack in ("gate_up", "down"))
        for part, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            for index, weight in enumerate(stack):
                tensors[f"{layer}.{module}.{index}.{part}_proj.weight"] = weight.clone()
    save_file(tensors, folder / "model.safetensors")
    assert_runs_natively(folder, expected)


def gptq_tensors(weight):
    codes, zeros = pack(weight.unpack().T, 4).T, pack((weight.zeros.long() - 1) % 16, 4)
    return {"qweight": codes, "qzeros": zeros, "scales": weight.scales}


def compressed_tensors(weight):
    return {
        "weight_packed": pack(weight.unpack().T, 4),
        "weight_scale": weight.scales.T,
        "weight_zero_point": pack(weight.zeros, 4).T,
        "weight_shape": torch.tensor(weight.shape),
    }


@pytest.mark.parametrize(
    ("format_name", "tensors_for"),
    [("gptq", gptq_tensors), ("awq-gemm", awq_tensors), ("compressed-tensors", compressed_tensors)],
)
def test_quantized_experts_and_a_quantized_router_match_transformers(tmp_path, format_name, tensors_for):
    folder = build_model(tmp_path, "qwen3_next", num_experts=8, moe_intermediate_size=32)
    path, floats, packed = folder / "model.safetensors", {}, {}
    for name, tensor in tensors_of(folder).items():
        if ".experts." in name or name.endswith(("mlp.gate.weight", "qkvz.weight", "q_proj.weight")):
            weight = round_to_nearest(tensor, 4, 32, search=False)
            floats[name], packed[name] = weight.dequantize().contiguous(), None
            module = name.removesuffix(".weight")
            packed |= {f"{module}.{key}": one.contiguous() for key, one in tensors_for(weight).items()}
    edit_tensors(path, floats)
    expected = transformers_logits(folder)
    edit_tensors(path, packed)
    assert assert_runs_natively(folder, expected).info.format == format_name


def test_mxfp4_experts_keep_their_values_and_stay_packed():
    folder = shared_path("families/gpt_oss")
    checkpoint, stored = open_native_checkpoint(folder), tensors_of(folder)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    codes, exponents = stored[f"{name}_blocks"][5].long(), stored[f"{name}_scales"][5].float()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
    expected = (values * 2 ** (exponents[..., None] - 127)).flatten(1)
    up = checkpoint.layer(1).feed_forward.linears["expert_up.5"]
    assert torch.equal(up.weight.dequantize(), expected[1::2])
    assert torch.equal(up.bias, stored[f"{name}_bias"][5, 1::2].float())
    assert (checkpoint.format, up.weight.bits) == ("mxfp4", 4)


def test_rounding_leaves_routers_gates_and_taps_as_they_are():
    checkpoint = open_native_checkpoint(shared_path("families/qwen3_5_moe"))
    for exact, rounded in zip(
        checkpoint.layer(0),
        RoundedModel(checkpoint, checkpoint, Quantization("rtn", 4, 32)).layer(0),
        strict=True,
    ):
        assert all(part.weight.bits == 4 for part in rounded.linears.values())
        assert len(exact.small_linears) == 2
        for role, part in exact.small_linears.items():
            assert torch.equal(rounded.small_linears[role].weight, part.weight)
        assert all(torch.equal(rounded.tensors[role], tensor) for role, tensor in exact.tensors.items())


def test_a_routers_bias_for_choosing_is_among_the_tensors_that_a_writer_copies(tmp_path):
    checkpoint = open_native_checkpoint(build_model(tmp_path, "glm4_moe"))
    assert "model.layers.1.mlp.gate.e_score_correction_bias" in set(checkpoint.other_tensors())


def test_opening_lists_the_tensors_no_more_often_for_more_experts(tmp_path, monkeypatch):
    def listings(experts):
        folder = build_model(tmp_path / str(experts), "qwen3_moe", num_experts=experts)
        changes = {}
        for name, tensor in tensors_of(folder).items():
            if ".experts." in name:
                own = gptq_tensors(round_to_nearest(tensor, 4, 32, search=False)).items()
                changes |= {name: None, **{name.replace("weight", key): one.contiguous() for key, one in own}}
        edit_tensors(folder / "model.safetensors", changes)
        calls.clear()
        open_native_checkpoint(folder)
        return len(calls)

    calls, iterate = [], TensorStore.__iter__
    monkeypatch.setattr(TensorStore, "__iter__", lambda store: calls.append(store) or iterate(store))
    assert listings(2) == listings(4) > 0


def test_stacks_that_do_not_suit_the_config_are_refused_under_their_own_name(tmp_path):
    folder = build_model(tmp_path, "granitemoe")
    edit_json(folder / "config.json", num_local_experts=5)
    with pytest.raises(LoadError, match=r"input_linear.weight has shape \[4, 128, 128\].*\[5, 128, 128\]"):
        load(folder)
