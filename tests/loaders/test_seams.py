"""A new source or a new block works with no change to the code above it."""

import json
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.ops import Linear
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.loaders.blocks.block import BaseBlock, Branch
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.families.family import BlockNames
from halfbyte.loaders.sources import registry
from halfbyte.loaders.sources.choice import ANY_WEIGHTS
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.tensors import LazyTensor, TensorStore
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.rounding.readers import RoundedModel
from halfbyte.modules.quantize.layers import LayerQuantizer, embed
from tests.quantize.conftest import usual_forms
from tests.tiny_models import DEFAULTS, build_model, edit_json, edit_tensors, load, logit_error, logits_of

TOKENS = list(range(5, 25))


class MemorySource(Source):
    """A model that lies in no file of its folder."""

    def __init__(self, path, original):
        super().__init__(path.parent, Config(str(path), json.loads((original / "config.json").read_text())))
        self.path, self._original = path, original

    @property
    def tensors(self):
        store = TensorStore(self.path, [])
        for name, tensor in load_file(self._original / "model.safetensors").items():
            store._tensors[name] = LazyTensor(tensor.dtype, tuple(tensor.shape), partial(torch.clone, tensor))
        return store

    def tokenizer(self):
        return load_tokenizer(self._original)


def test_a_model_from_another_kind_of_source_loads_and_rounds_alike(llama, tmp_path, monkeypatch):
    expected = load(llama, bits=4)
    (path := tmp_path / "model.other").touch()
    monkeypatch.setattr(registry, "FINDERS", (lambda *_: [MemorySource(path, llama)], *registry.FINDERS))
    model = load(path, bits=4)
    assert torch.equal(logits_of(model, TOKENS), logits_of(expected, TOKENS))
    assert model.tokenizer.encode("Hello") == expected.tokenizer.encode("Hello")


@dataclass(frozen=True)
class OneLinear(BaseBlock):
    """A mixer that mixes nothing."""

    widest_activation = 128

    def linear_shapes(self, hidden_size):
        return {"in": (128, hidden_size), "out": (hidden_size, 128)}

    def branch(self, hidden, norm, weights):
        inner = replace(hidden, name="inner", width=128)
        first = Linear(hidden, inner, (weights.linears["in"],), norm, "relu")
        return Branch((first,), (Linear(inner, hidden, (weights.linears["out"],), accumulate=True),))


@pytest.fixture
def hybrid(tmp_path):
    """A LLaMA whose second layer has the new mixer, and transformers' model of the same."""
    from transformers import AutoModelForCausalLM

    folder = build_model(tmp_path / "hybrid")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    old = theirs.model.layers[1].self_attn
    old.forward = lambda hidden_states, **_: (old.o_proj(functional.relu(old.q_proj(hidden_states))), None)
    edit_tensors(
        folder / "model.safetensors", {f"model.layers.1.self_attn.{x}_proj.weight": None for x in "kv"}
    )

    [source] = registry.find_sources(folder, ANY_WEIGHTS)
    spec, layout, _ = architecture = describe_model(source.config, folder.name)
    names = BlockNames(norm="input_layernorm", linears={"in": "self_attn.q_proj", "out": "self_attn.o_proj"})
    architecture = architecture._replace(
        spec=replace(spec, layers=(spec.layers[0], replace(spec.layers[1], mixer=OneLinear()))),
        layout=replace(layout, blocks={**layout.blocks, OneLinear: names}),
    )
    return NativeCheckpoint(architecture, source, source.quantize_config), theirs


def test_a_layer_with_another_mixer_loads_rounds_and_runs(hybrid):
    checkpoint, theirs = hybrid
    expected = theirs(torch.tensor([TOKENS])).logits[0].detach()

    def error(weights):
        runner = DeviceRunner(DecoderGraph(checkpoint.spec), weights, ReferenceBackend(), Limits(32, 32, 1))
        return logit_error(runner.forward(Batch.of([Span(TOKENS, 0, [0], len(TOKENS))])), expected)

    assert error(checkpoint) < 1e-4
    assert (
        error(checkpoint)
        < error(RoundedModel(checkpoint, checkpoint, Quantization("rtn", 8, 32)))
        < error(RoundedModel(checkpoint, checkpoint, Quantization("rtn", 4, 32)))
    )
    assert checkpoint.spec.kv_bytes_per_token == 4 * 2 * 32  # the first layer's alone


def test_a_layer_with_another_mixer_is_quantized(hybrid):
    checkpoint, _ = hybrid
    entering = embed(checkpoint, torch.arange(128).view(4, 32))
    quantizer = LayerQuantizer(checkpoint, usual_forms(checkpoint), torch.device("cpu"), entering, entering)
    for index, linears in enumerate(checkpoint.linears_by_layer()):
        shapes = {
            name: weight.shape for name, weight in quantizer.quantize(index, lambda _: None, {}).items()
        }
        assert shapes == {linear.name: (linear.out_features, linear.in_features) for linear in linears}


@pytest.mark.parametrize("model_type", DEFAULTS)
@pytest.mark.slow
def test_a_config_with_absurdly_many_layers_is_refused_at_once(tmp_path, model_type):
    edit_json(build_model(tmp_path, model_type) / "config.json", num_hidden_layers=10**10, n_layer=10**10)
    with pytest.raises(LoadError, match="at most 4096"):
        load(tmp_path)
