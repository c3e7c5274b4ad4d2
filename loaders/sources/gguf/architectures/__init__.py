"""The architectures that a GGUF may name. Each gives its config and its tensors in Hugging Face's words."""

from collections.abc import Mapping
from types import MappingProxyType

from halfbyte.loaders.sources.gguf.architectures import (
    bert,
    gemma,
    gemma4,
    glm4,
    gpt,
    gpt_oss,
    granite,
    lfm2,
    llama,
    phi3,
    qwen3_5,
)
from halfbyte.loaders.sources.gguf.architectures.architecture import Architecture

# By general.architecture.
ARCHITECTURES: Mapping[str, Architecture] = MappingProxyType(
    {
        "llama": Architecture(llama.llama),
        "mistral3": Architecture(llama.mistral3),
        "smollm3": Architecture(llama.smollm3),
        "qwen2": Architecture(llama.qwen2),
        "qwen3": Architecture(llama.qwen3, pools=True),
        "qwen3moe": Architecture(llama.qwen3_moe),
        "qwen3vl": Architecture(llama.qwen3_vl),
        "qwen3vlmoe": Architecture(llama.qwen3_vl_moe),
        "qwen35": Architecture(qwen3_5.dense, drafts=True, kv_by_layer=True),
        "qwen35moe": Architecture(qwen3_5.moe, drafts=True, kv_by_layer=True),
        "qwen3next": Architecture(qwen3_5.qwen3_next, drafts=True, kv_by_layer=True),
        "gemma2": Architecture(gemma.gemma2),
        "gemma3": Architecture(gemma.gemma3),
        "gemma4": Architecture(gemma4.gemma4, kv_by_layer=True),
        "gpt-oss": Architecture(gpt_oss.gpt_oss),
        "gptoss": Architecture(gpt_oss.gpt_oss),  # Ollama's
        "granite": Architecture(granite.granite),
        "granitemoe": Architecture(granite.granite),
        "lfm2": Architecture(lfm2.dense, kv_by_layer=True),
        "lfm2moe": Architecture(lfm2.moe, kv_by_layer=True),
        "phi3": Architecture(phi3.phi3),
        "glm4": Architecture(glm4.dense, drafts=True),
        "glm4moe": Architecture(glm4.moe, drafts=True),
        "gptneox": Architecture(gpt.gptneox),
        "gpt2": Architecture(gpt.gpt2),
        "bert": Architecture(bert.bert, pools=True, looks_both_ways=True),
    }
)
