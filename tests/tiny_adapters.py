"""Random adapters for tiny models, written by the peft package."""

import gguf
import torch
from safetensors.torch import load_file

from tests.gguf_writer import Contents, _rearranged, encode


def build_adapter(folder, base, seed=0, spread=0.06, **config):
    """Writes a PEFT folder for the model in `base`, and returns peft's model. `config` is LoraConfig's."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **config}
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), LoraConfig(**config)
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_A" in name or ".lora_B" in name:
            parameter.data.normal_(std=spread, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def merged_logits(model, tokens):
    return model.merge_and_unload()(torch.tensor([tokens])).logits[0]


def as_gguf(folder, path, architecture, heads, kv_heads, alpha=6.0, type_name="F32"):
    """A PEFT folder's adapter, as llama.cpp's converter writes it."""
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known, 8), {}
    settings = {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    for key, values in load_file(folder / "adapter_model.safetensors").items():
        module, _, half = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        name, values = f"{names.get_name(module)}.weight.{half.lower()}", values.numpy()
        if half == "lora_B":
            tensors[name] = _rearranged(architecture, name, values, settings)
        else:
            tensors[name] = encode(values, type_name)
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return Contents(metadata | {"adapter.lora.alpha": alpha}, tensors).write(path)
