"""The GPTQ layouts that no published fixture covers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from benchmarks.gptq_file import write_llama_gptq
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats import find_linear
from halfbyte.loaders.formats.format import LinearName, QuantizeConfig
from halfbyte.loaders.formats.gptq import zero_points
from halfbyte.loaders.tensors import TensorStore
from tests.loaders.gptq_files import pack, random_layer
from tests.tiny_models import load


def config_of(folder, **values):
    return QuantizeConfig.read(folder, Config("config.json", {"quantization_config": values}))


def read(folder, tensors, shape, **config):
    save_file(tensors, path := folder / "layer.safetensors")
    stored = find_linear(TensorStore(path, [path]), LinearName("l", *shape), config_of(folder, **config))
    return stored.read().dequantize()


def words(*values):
    return torch.tensor([values]).to(torch.int32)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    outputs=st.sampled_from([8, 32, 40]),
    inputs=st.sampled_from([32, 96, 160, 256]),
    group_size=st.sampled_from([16, 24, 32, 128, 1024]),
    act_order=st.booleans(),
    v2=st.booleans(),
)
def test_any_bits_groups_and_order(tmp_path_factory, bits, outputs, inputs, group_size, act_order, v2):
    tensors, zeros, expected = random_layer("l", outputs, inputs, bits, group_size, act_order)
    if v2:
        tensors["l.qzeros"] = pack(zeros, bits)
    folder = tmp_path_factory.mktemp("layer")
    actual = read(folder, tensors, expected.shape, checkpoint_format="gptq_v2" if v2 else None)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("inputs", "group_size", "stated"), [(192, 128, None), (192, 96, 96), (576, 96, None), (256, 64, 128)]
)
def test_group_size_without_g_idx(tmp_path, inputs, group_size, stated):
    tensors, _, expected = random_layer("l", 8, inputs, 4, group_size)
    del tensors["l.g_idx"]
    assert torch.equal(read(tmp_path, tensors, expected.shape, group_size=stated), expected)


@pytest.mark.parametrize(
    ("word", "quantizer"),
    [(0x31876F42, None), (0x31875F42, ["gptqmodel:2.2.0"]), (0x31875F42, "gptqmodel:0.9.1-dev")],
)
def test_each_v1_writers_zero_point_of_zero(tmp_path, word, quantizer):
    config = config_of(tmp_path, bits=4, meta={"quantizer": quantizer})
    assert zero_points(words(word), 4, 8, config).tolist() == [[3, 5, 0, 7, 8, 9, 2, 4]]


@pytest.mark.parametrize(
    ("version", "triple"),
    [("6.1.0", (0, 0xB6DB6DB7, 0x49249249)), ("7.0.0", (0xDB6DB6DB, 0xB6DB6DB6, 0x6DB6DB6D))],
)
def test_gptqmodel_3_bit_zero_points(tmp_path, version, triple):
    config = config_of(tmp_path, bits=3, meta={"quantizer": [f"gptqmodel:{version}"]})
    assert zero_points(words(*triple, *triple), 3, 64, config).tolist() == [[4] * 64]


@pytest.mark.parametrize(("version", "subtracted"), [("7.3.1", 0x11111111), ("7.3.2", 0x01010101)])
def test_gptqmodel_mixed_bits_zero_points(tmp_path, version, subtracted):
    config = config_of(tmp_path, bits=4, meta={"quantizer": [f"gptqmodel:{version}"]})
    assert zero_points(words(0x80808080 - subtracted), 8, 4, config).tolist() == [[128] * 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"l.g_idx": torch.full((64,), 2, dtype=torch.int32)}, "outside 0 to 1"),
        ({"l.g_idx": torch.zeros(64, dtype=torch.int32)}, "uses 1 of the 2 groups"),
        ({"l.qzeros": None}, r"no tensor l\.qzeros"),
        ({"l.qweight": None}, r"no tensor l\.qweight"),
        ({"l.g_idx": None, "other.g_idx": torch.zeros(1)}, r"no tensor l\.g_idx"),
        ({"l.scales": torch.ones(2, 9)}, r"l\.scales has shape \[2, 9\]"),
        ({"l.qweight": torch.zeros(10, 8, dtype=torch.int32)}, "2, 3, 4 or 8 bits"),
        ({"l.qweight": torch.zeros(16, 8, dtype=torch.int16)}, "int16"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, change, message):
    tensors = random_layer("l", 8, 64, 4, 32)[0] | change
    with pytest.raises(LoadError, match=message):
        read(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, (8, 64))


def test_another_layout_under_gptqs_names_is_refused(tmp_path):
    with pytest.raises(LoadError, match="bitblas"):
        read(tmp_path, random_layer("l", 8, 64, 4, 32)[0], (8, 64), checkpoint_format="bitblas")


def test_the_benchmarks_folder_loads(tmp_path):
    info = load(write_llama_gptq("llama-tiny", tmp_path)).info
    assert (info.format, info.bits, info.group_size) == ("gptq", 4, 128)
