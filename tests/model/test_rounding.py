"""Rounding a float model while it loads."""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

from halfbyte.kernels.reference.backend import ReferenceBackend
from halfbyte.loaders.adapters.sites import with_sites
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.modules.model.lazy_model import CheckpointModel
from halfbyte.modules.model.parallel.split import split
from halfbyte.modules.model.plan import ModelRequest
from halfbyte.modules.model.rounding.importance import DAMPING, Probe, probe_tokens
from tests.tiny_models import GEMMA4_SHARED_KV, build_model, load, logits_of, write_tokenizer


def lazy(folder, bits=4, group_size=None, ranks=1):
    return CheckpointModel(ModelRequest(folder.name, WeightChoice(bits, group_size)), folder, ranks)


def linears(layer):
    return {role: part.weight for block in layer for role, part in block.linears.items()}


def same(first, second):
    pairs = zip(linears(first).values(), linears(second).values(), strict=True)
    return all(torch.equal(one.dequantize(), other.dequantize()) for one, other in pairs)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("llama"), intermediate_size=1056)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("llama", {}), ("granitemoe", {}), ("qwen3_next", {}), ("gemma4_text", GEMMA4_SHARED_KV)],
)
def test_the_probe_sees_the_inputs_that_transformers_does(tmp_path, model_type, config):
    checkpoint = lazy(build_model(tmp_path, model_type, **config)).checkpoint
    spec, seen = checkpoint.spec, []
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs.model.layers[-1].self_attn.o_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    with torch.no_grad():
        theirs(torch.tensor(probe_tokens(spec, [1])))
    squares = seen[0].square().mean((0, 1))

    probe = Probe(spec, [1], checkpoint.inputs())
    for index in range(len(spec.layers)):
        layer = with_sites(checkpoint.layer(index), index)
        importance = probe.through(layer, map)
        for part in (part for block in layer for part in block.linears.values()):
            assert importance[part.site].shape == part.weight.shape[1:]
    assert torch.allclose(importance[f"{index}.0.output"], squares / squares.median() + DAMPING, rtol=1e-3)


def test_large_inputs_cost_far_less_than_with_zero_points(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(build_model(tmp_path / "plain"))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, ::32] *= 30  # which no norm's or matrix's weights give away
    model.save_pretrained(folder := write_tokenizer(tmp_path / "spiky"))
    tokens = list(range(5, 69))
    exact = logits_of(load(folder), tokens)
    table, zeros = (
        (logits_of(load(folder, bits=4, group_size=size), tokens) - exact).norm() for size in (None, 32)
    )
    assert table < 0.7 * zeros


@pytest.mark.parametrize(("bits", "group_size", "used"), [(4, 32, 32), (3, -1, -1), (8, None, 32)])
def test_a_group_size_or_8_bits_mean_plain_zero_points(llama, bits, group_size, used):
    model = lazy(llama, bits, group_size)
    floats = linears(model.checkpoint.layer(1))
    for role, weight in linears(model.weights().layer(1)).items():
        assert weight.table is None
        assert torch.equal(weight.dequantize(), round_to_nearest(floats[role], bits, used).dequantize())


def test_the_weights_depend_on_neither_threads_nor_the_order_of_reading(llama):
    threads, layers = torch.get_num_threads(), []
    try:
        for count, order in ((1, [0, 1]), (3, [1]), (2, [1, 0, 1])):
            torch.set_num_threads(count)
            layers.append(list(map(lazy(llama).weights().layer, order))[-1])
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert same(*layers[:2]) and same(*layers[1:])


@pytest.mark.parametrize(
    ("model_type", "config", "wider"),
    [
        ("llama", {"intermediate_size": 1056}, {"key": 6, "value": 6, "output": 5}),
        ("gpt_neox", {"intermediate_size": 512}, {"query": 5, "key": 5, "value": 5}),
        ("gpt2", {"n_inner": 64}, {}),
    ],
)
def test_attention_gets_the_bits_that_its_layer_can_spare_and_the_estimate_knows(
    tmp_path, model_type, config, wider
):
    model = lazy(build_model(tmp_path, model_type, **config))
    weights = linears(model.weights().layer(0))
    assert {role: weight.bits for role, weight in weights.items() if weight.bits != 4} == wider
    assert model.footprint(ReferenceBackend()).layers[0] == sum(weight.nbytes for weight in weights.values())


def test_only_a_matrix_that_32_does_not_divide_gets_zero_points(tmp_path):
    weights = linears(lazy(build_model(tmp_path, intermediate_size=200)).weights().layer(0))
    assert [role for role, weight in weights.items() if weight.table is None] == ["down"]


def test_ranks_that_would_cut_a_group_get_zero_points_and_are_told(tmp_path, llama, caplog):
    caplog.set_level(logging.INFO)
    model = lazy(llama, ranks=2)
    assert model.rounding.table and model.input_multiple == 32
    model = lazy(build_model(tmp_path, head_dim=20, num_attention_heads=8), ranks=2)
    assert not model.rounding.table and "2 ranks may cut it inside a group" in caplog.text
    assert len(split(model.spec, 2, model.input_multiple)) == 2
