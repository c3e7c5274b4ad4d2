"""Marlin, AWQ and compressed-tensors against their definitions, and damaged copies of every format."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats import find_linear
from halfbyte.loaders.formats.format import LinearName, QuantizeConfig
from halfbyte.loaders.tensors import LazyTensor, TensorStore
from halfbyte.modules.convert import gptq, marlin
from tests.loaders.gptq_files import pack
from tests.shared import shared_path
from tests.tiny_models import build_model, edit_json, edit_tensors, load, logit_error, logits_of

LAYER = "model.layers.1.mlp.down_proj"
TOKENS = list(range(5, 25))


def random_weight(outputs, inputs, bits, group_size, symmetric=False, act_order=False, lowest_zero=0):
    random, size = torch.Generator().manual_seed(outputs + inputs), min(group_size, inputs)
    groups = (-(-inputs // size), outputs)
    zeros = torch.randint(lowest_zero, 2**bits, groups, generator=random)
    return QuantizedWeight.from_codes(
        torch.randint(2**bits, (inputs, outputs), generator=random),
        (torch.rand(groups, generator=random) / 2**bits / 4).half(),
        zeros.fill_(2 ** (bits - 1)) if symmetric else zeros,
        bits,
        size,
        torch.randperm(inputs, generator=random) // size if act_order else None,
    )


def assert_reads_back(tensors, weight, tmp_path, **config):
    store = TensorStore(tmp_path, [])
    for key, tensor in tensors.items():
        store._tensors[f"layer.{key}"] = LazyTensor(tensor.dtype, tuple(tensor.shape), tensor.contiguous)
    stated = QuantizeConfig.read(tmp_path, Config("config.json", {"quantization_config": config}))
    read = find_linear(store, LinearName("layer", *weight.shape), stated).read()
    assert torch.equal(read.dequantize(), weight.dequantize())


def awq_tensors(weight):
    def words(values):
        return pack(values.view(len(values), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": words(weight.unpack()), "qzeros": words(weight.zeros), "scales": weight.scales}


@pytest.fixture(scope="module")
def nowhere(tmp_path_factory):
    return tmp_path_factory.mktemp("empty")


SHAPES = {
    "outputs": st.integers(1, 70),
    "inputs": st.integers(32, 200),
    "group_size": st.sampled_from([16, 32, 48, 128, 999]),
}


@settings(max_examples=60)
@given(
    **SHAPES,
    bits=st.sampled_from([2, 3, 4, 8]),
    act_order=st.booleans(),
    version=st.sampled_from(["gptq", "gptq_v2"]),
)
def test_gptq_round_trips(nowhere, outputs, inputs, group_size, bits, act_order, version):
    weight = random_weight(
        outputs, inputs, bits, group_size, act_order=act_order, lowest_zero=int(version == "gptq")
    )
    assert_reads_back(gptq.tensors(weight, version), weight, nowhere, checkpoint_format=version)


@settings(max_examples=40)
@given(**SHAPES, bits=st.sampled_from([4, 8]), act_order=st.booleans(), symmetric=st.booleans())
def test_compressed_tensors_round_trips(nowhere, outputs, inputs, group_size, bits, act_order, symmetric):
    weight = random_weight(outputs, inputs, bits, group_size, symmetric, act_order)
    tensors = {"weight_packed": pack(weight.unpack().T, bits), "weight_scale": weight.scales.T}
    tensors["weight_shape"] = torch.tensor(weight.shape)
    tensors |= {} if symmetric else {"weight_zero_point": pack(weight.zeros, bits).T}
    tensors |= {"weight_g_idx": weight.group_index.int()} if act_order else {}
    schemes = {"group_0": {"weights": {"group_size": group_size, "symmetric": symmetric}}}
    assert_reads_back(tensors, weight, nowhere, quant_method="compressed-tensors", config_groups=schemes)


@settings(max_examples=30)
@given(**SHAPES)
def test_awq_round_trips(nowhere, outputs, inputs, group_size):
    weight = random_weight(8 * outputs, inputs, 4, group_size)
    assert_reads_back(awq_tensors(weight), weight, nowhere, w_bit=4, q_group_size=group_size, version="GEMM")


@settings(max_examples=12)
@given(outputs=st.integers(1, 3), inputs=st.integers(1, 3), group_size=st.sampled_from([128, 999]))
def test_marlin_round_trips_and_puts_each_nibble_where_the_kernel_expects(
    nowhere, outputs, inputs, group_size
):
    weight = random_weight(256 * outputs, 128 * inputs, 4, group_size, symmetric=True)
    tensors = marlin.tensors(weight)
    assert_reads_back(tensors, weight, nowhere)
    tile, column = torch.meshgrid(*map(torch.arange, tensors["B"].shape), indexing="ij")
    run, thread, quarter = column // 128, column % 128 // 4, column % 4
    for nibble, (down, across) in enumerate(zip((0, 8, 0, 8, 1, 9, 1, 9), (0, 0, 8, 8) * 2, strict=True)):
        k, n = 16 * tile + 2 * (thread % 4) + down, 64 * run + 16 * quarter + thread // 4 + across
        assert torch.equal(tensors["B"] >> 4 * nibble & 15, weight.unpack()[k, n].int())


def test_awq_divides_a_gateless_activation_by_its_scales(tmp_path, caplog):
    path, mlp = build_model(tmp_path, "gpt_neox") / "model.safetensors", "gpt_neox.layers.1.mlp"
    weight, scales = random_weight(128, 256, 4, 64), torch.linspace(0.5, 3, 256).half()
    edit_tensors(path, {f"{mlp}.dense_4h_to_h.weight": weight.dequantize().contiguous() / scales})
    expected = logits_of(load(tmp_path), TOKENS)
    packed = {f"{mlp}.dense_4h_to_h.{key}": tensor for key, tensor in awq_tensors(weight).items()}
    edit_tensors(path, packed | {f"{mlp}.dense_4h_to_h.weight": None, f"{mlp}.act.scales": scales})
    assert logit_error(logits_of(load(tmp_path), TOKENS), expected) < 1e-5
    assert "held in 16 bits" in caplog.text


def copy_of(case, tmp_path):
    """A writable copy, with its weights in model.safetensors."""
    folder = shutil.copytree(
        shared_path("checkpoints") / case, tmp_path / case, copy_function=shutil.copyfile
    )
    for path in [folder, *folder.glob("*-gpu")]:
        path.chmod(0o755)
    for path in [*folder.glob("*.pt"), *folder.glob("*.safetensors")]:
        tensors = torch.load(path) if path.suffix == ".pt" else load_file(path)
        tensors = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
        path.unlink()
        save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("case", "claim", "found"),
    [
        ("llama-awq", "gptq", "awq-gemm"),
        ("llama-marlin-128g", "gptq", "marlin"),
        ("llama-w4a16", "awq", "compressed-tensors"),
        ("llama-sym-128g", "awq", "gptq"),
        ("llama-sym-128g", "marlin", "gptq"),
    ],
)
def test_the_tensors_decide_and_a_config_that_disagrees_is_reported(tmp_path, caplog, case, claim, found):
    folder = copy_of(case, tmp_path)
    expected = logits_of(load(folder), TOKENS)
    assert "WARNING" not in caplog.text
    edit_json(folder / "quantize_config.json", quant_method=claim)
    model = load(folder)
    assert model.info.format == found and torch.equal(logits_of(model, TOKENS), expected)
    assert f"says {claim}" in caplog.text and f"in the {found} format" in caplog.text


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("llama-awq", {"quant_method": "awq", "version": "gemv"}, "awq gemv, which halfbyte does not read"),
        ("llama-w4a16", {"quant_method": "compressed-tensors", "format": "nvfp4"}, "nvfp4, which"),
        ("llama-w4a16", {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform"),
        ("llama-w4a16", {"config_groups": {"a": {"weights": {"symmetric": False}}}}, "weight_zero_point"),
    ],
)
def test_layouts_that_would_be_misread_are_refused(tmp_path, case, config, message):
    folder = copy_of(case, tmp_path)
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(LoadError, match=message):
        load(folder)


TENSORS = {  # the scales first
    "llama-legacy": ("scales", "qweight", "zeros"),
    "llama-actorder": ("scales", "qweight", "qzeros", "g_idx"),
    "llama-sym-channel": ("scales", "qweight", "qzeros"),
    "llama-awq": ("scales", "qweight", "qzeros"),
    "llama-marlin-128g": ("s", "B"),
    "llama-w4a16": ("weight_scale", "weight_packed", "weight_shape"),
}


@pytest.mark.parametrize("case", TENSORS)
@pytest.mark.slow
def test_damage_is_an_error_that_names_the_layer(tmp_path, case):
    folder = copy_of(case, tmp_path)
    path = folder / "model.safetensors"
    whole, tensors = path.read_bytes(), {name: one.clone() for name, one in load_file(path).items()}
    names = [f"{LAYER}.{key}" for key in TENSORS[case]]
    damages = [{names[0]: tensors[names[0]].clone().index_fill_(0, torch.tensor(0), torch.nan)}]
    for name in names:
        one = tensors[name]
        damages += [{name: wrong} for wrong in (None, one[..., 2:].contiguous(), one[None], one.flatten()[0])]
        damages += [{name: one[:1]}, {name: one[1:]}] * (len(one) > 1) + [{name: one.to(torch.int16)}]
    if order := {"llama-w4a16": "weight_g_idx"}.get(case, "g_idx" * (f"{LAYER}.g_idx" in tensors)):
        damages += [{f"{LAYER}.{order}": torch.full((512,), group).int()} for group in (-1, 4, 2**30)]
    for damage in damages:
        edit_tensors(path, damage)
        with pytest.raises(LoadError, match=LAYER if "weight_g_idx" not in str(damage) else "weight_g_idx"):
            load(folder, "cpu")
        path.write_bytes(whole)
    path.write_bytes(whole[:-100])
    with pytest.raises(LoadError, match="truncated"):
        load(folder, "cpu")


@pytest.mark.parametrize(
    "stray",
    ["self_attn.k_scale", "self_attn.kv_scale", "self_attn.rotary_emb.cos_cached", "attn.causal_mask"],
)
def test_what_is_saved_with_the_weights_but_is_none_is_ignored(llama, caplog, stray):
    edit_tensors(llama / "model.safetensors", {f"model.layers.0.{stray}": torch.ones(1)})
    load(llama)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_marlin_without_the_biases_that_its_family_has_is_reported(tmp_path, caplog, model_type):
    folder = copy_of("llama-marlin-128g", tmp_path)
    edit_json(folder / "config.json", model_type=model_type)
    load(folder)
    assert ("has no biases" in caplog.text) == (model_type == "qwen2")


def test_a_float_model_with_nan_or_with_one_bias_missing(tmp_path):
    path, layer = build_model(tmp_path, "opt") / "model.safetensors", "model.decoder.layers.1.fc1"
    for damage in ({f"{layer}.weight": torch.full((256, 128), torch.nan)}, {f"{layer}.bias": None}):
        edit_tensors(path, damage)
        with pytest.raises(LoadError, match=next(iter(damage)).removesuffix(".weight")):
            load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.layers.1.attention.dense.weight.1.bin", lambda data: data[:-2], r"weight\.1\.bin has"),
        ("model.layers.1.attention.dense.weight.1.bin", None, r"weight\.1\.bin is missing"),
        ("model.wte.bin", lambda data: b"\xff\xff" + data[2:], "embed_in is damaged"),
        ("model.layers.0.mlp.dense_h_to_4h.weight.1.bin", lambda data: b"\xff" * len(data), "4h is damaged"),
        ("config.ini", lambda data: data.replace(b"fp16", b"fp32"), "config.ini calls for"),
        ("config.ini", lambda data: data.replace(b"num_layer = 2", b"num_layer = 1"), "num_layer"),
        ("config.ini", lambda data: data[:40], "config.ini"),
        ("config.ini", lambda data: data.replace(b"[gptneox]", b"[gpt]"), "GPT-NeoX exports alone"),
        ("config.ini", lambda data: data, "--tokenizer"),
    ],
)
def test_a_damaged_fastertransformer_export(tmp_path, name, damage, message):
    path = copy_of("neox-ft-parallel", tmp_path) / "2-gpu" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    source = shared_path("checkpoints") / "neox-float-parallel"
    with pytest.raises(LoadError, match=message):
        load(path.parent, "cpu", tokenizer=None if message == "--tokenizer" else str(source))
