"""Models of the released sizes, with their towers, as transformers shapes them. No weight exists."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.tensors import LazyTensor, TensorStore

pytestmark = pytest.mark.slow

E4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42, "num_key_value_heads": 2}
E4B |= {"num_kv_shared_layers": 18}
A4B = {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 6, "num_attention_heads": 16}
A4B |= {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
A4B |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
# What differs from transformers' defaults. Mixtures keep a few layers, since each expert takes time.
MODELS = {
    "Gemma 4 E4B": ("gemma4", {"text_config": E4B, "vision_config": {}, "audio_config": {}}),
    "Gemma 4 26B-A4B": ("gemma4", {"text_config": A4B, "vision_config": {}}),
    "unified Gemma 4": ("gemma4_unified", {"vision_config": {}, "audio_config": {}}),
    "Qwen3.5 35B-A3B": ("qwen3_5_moe", {"text_config": {"num_hidden_layers": 4}}),
    "Qwen3-Next": ("qwen3_next", {"num_hidden_layers": 4}),
    "gpt-oss 120B": ("gpt_oss", {"num_hidden_layers": 2}),
    "GLM-4.5-Air": ("glm4_moe", {"num_hidden_layers": 2, "head_dim": 128, "attention_bias": True}),
}


class Shapes(Source):
    def __init__(self, folder, model):
        super().__init__(folder, Config("config.json", json.loads(model.config.to_json_string())))
        self.path, self._model = folder, model

    @property
    def tensors(self):
        held = self._model.state_dict()
        if self._model.lm_head.weight is self._model.get_input_embeddings().weight:
            del held["lm_head.weight"]
        ones = {
            name: LazyTensor(one.dtype, tuple(one.shape), lambda one=one: torch.ones(one.shape))
            for name, one in held.items()
        }
        return TensorStore(self.path, []).replacing((), ones)


@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_has_its_place(tmp_path, caplog, name):
    model_type, values = MODELS[name]
    config = AutoConfig.for_model(model_type, **copy.deepcopy(values))
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device("meta"):
        source = Shapes(tmp_path, kind.from_config(config))
    caplog.clear()
    checkpoint = NativeCheckpoint(describe_model(source.config, name), source, source.quantize_config)
    stored = source.tensors
    assert checkpoint.parameters() == sum(torch.Size(stored[each].shape).numel() for each in stored)
    assert not caplog.text
