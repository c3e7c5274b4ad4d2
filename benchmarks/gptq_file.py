"""Writes a LLaMA shape's random weights as a GPTQ folder with one safetensors file."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from halfbyte.kernels.packing import pack_bits
from halfbyte.loaders.config import Config
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.random_weights import RandomWeights, shape_spec


def write_llama_gptq(shape: str, cache: Path) -> Path:
    folder, spec = cache / f"{shape}-gptq", shape_spec(shape)
    if (folder / "config.json").exists():  # it is written last
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    attention, mlp = spec.layers[0]
    config = {
        "model_type": "llama",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": mlp.intermediate_size,
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": attention.num_attention_heads,
        "num_key_value_heads": attention.num_key_value_heads,
        "max_position_embeddings": spec.max_position_embeddings,
    }
    _, layout, _ = describe_model(Config(shape, config), folder.name)
    weights = RandomWeights(spec)
    tensors = {
        f"{layout.base}{layout.tokens}.weight": weights.inputs().tokens,
        f"{layout.base}{layout.final_norm}.weight": torch.ones(spec.hidden_size),
        f"{layout.head}.weight": weights.outputs().head.weight,
    }
    for index, layer in enumerate(spec.layers):
        prefix = f"{layout.base}{layout.layers}.{index}"
        for block, own in zip(layer, weights.layer(index), strict=True):
            names = layout.blocks[type(block)]
            tensors[f"{prefix}.{names.norm}.weight"] = torch.ones(spec.hidden_size)
            for role, name in names.linears.items():
                weight = own.linears[role].weight
                tensors[f"{prefix}.{name}.qweight"] = weight.codes
                tensors[f"{prefix}.{name}.scales"] = weight.scales
                tensors[f"{prefix}.{name}.qzeros"] = pack_bits(weight.zeros.T - 1, weight.bits).T.contiguous()
                tensors[f"{prefix}.{name}.g_idx"] = weight.input_groups().int()
    save_file(tensors, folder / "model.safetensors")

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
