"""An adapter as llama.cpp's converter writes it: NAME.weight.lora_a and .lora_b, in a GGUF base's order."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import gguf
import numpy as np
import torch
from torch import Tensor

from halfbyte.kernels.adapter import LowRank
from halfbyte.loaders.adapters import sites
from halfbyte.loaders.adapters.target import PlacedBlock, Target, Targets, placed_blocks
from halfbyte.loaders.blocks import (
    Block,
    DeltaNet,
    LayerInput,
    MixtureOfExperts,
    Mlp,
    SelfAttention,
    ShortConvolution,
)
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.architectures import ARCHITECTURES
from halfbyte.loaders.sources.gguf.cursor import open_cursor, shown
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry

A, B = ".weight.lora_a", ".weight.lora_b"
# The architectures whose converter puts rows that rotate together side by side, or cycles DeltaNet's heads.
PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
CYCLED = ("qwen35", "qwen35moe")

Names = tuple[tuple[str, str], ...]  # a tensor's name, and the roles whose rows it holds end to end
MLP: Names = (("ffn_gate", "gate"), ("ffn_up", "up"), ("ffn_up", "gate up"), ("ffn_down", "down"))
NAMES: Mapping[type[Block], Names] = {
    SelfAttention: (
        *(("attn_q", "query"), ("attn_k", "key"), ("attn_v", "value")),
        *(("attn_qkv", "query key value"), ("attn_output", "output")),
    ),
    DeltaNet: (
        *(("attn_qkv", "query key value"), ("attn_gate", "gate")),
        *(("ssm_beta", "write"), ("ssm_alpha", "forget"), ("ssm_out", "output")),
    ),
    ShortConvolution: (
        ("shortconv.in_proj", "input_gate output_gate input"),
        ("shortconv.out_proj", "output"),
    ),
    Mlp: MLP,
    MixtureOfExperts: (
        *MLP,
        *((f"{name}_shexp", roles) for name, roles in MLP),
        *(("ffn_gate_inp", "router"), ("ffn_gate_inp_shexp", "shared_gate")),
    ),
    LayerInput: (("inp_gate", "gate"), ("proj", "down")),
}


def read_gguf(header: Header) -> Iterator[tuple[str, LowRank]]:
    """Each matrix's update, by a name such as blk.0.attn_q."""
    path, metadata, tensors = header.path, header.metadata, header.tensors
    if header.kind != "adapter" or metadata.text("adapter.type") not in (None, "lora"):
        raise LoadError(f"{path} is no LoRA adapter; convert one with llama.cpp's convert_lora_to_gguf.py")
    if header.architecture not in ARCHITECTURES:
        raise LoadError(f"{path} is for the architecture {header.architecture!r:.40}; give its PEFT folder")
    if "adapter.alora.invocation_tokens" in metadata:
        raise LoadError(f"{path} is an activated LoRA, which halfbyte does not support")
    alpha = metadata.get("adapter.lora.alpha", 0)
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        raise LoadError(f"{path}: adapter.lora.alpha is no number; convert it again")
    for name in tensors:
        matrix = name.removesuffix(A).removesuffix(B)
        if matrix + A not in tensors or matrix + B not in tensors:
            raise LoadError(f"{path} has {shown(name)}, which is not one of a pair of lora_a and lora_b")
        if name.endswith(A):
            a, b = _values(tensors[name]), _values(tensors[matrix + B])
            yield matrix, LowRank(a, b, alpha / max(1, len(a)) if alpha else 1.0)


def gguf_targets(checkpoint: NativeCheckpoint, architecture: str | None) -> Targets:
    spec, targets = checkpoint.spec, defaultdict(list)
    targets["output"].append(Target.whole(sites.HEAD, spec.vocab_size, checkpoint.embedding_size))
    if block := spec.layer_input:
        targets["per_layer_model_proj"].append(
            Target.whole(sites.LAYER_INPUTS, block.inputs.width, spec.hidden_size)
        )
    for placed in placed_blocks(spec):
        for name, roles in NAMES[type(placed.block)]:
            if all(role in placed.shapes for role in roles.split()):
                targets[f"blk.{placed.layer}.{name}"].append(_target(placed, roles.split(), architecture))
    return targets


def _target(placed: PlacedBlock, roles: list[str], architecture: str | None) -> Target:
    block = placed.block
    if isinstance(block, SelfAttention) and block.gated and roles == ["query"]:
        return placed.target(["query", "gate"], block.num_attention_heads)
    target = placed.target(roles, cycled=architecture in CYCLED)
    if not isinstance(block, SelfAttention) or architecture not in PAIRED:
        return target
    parts = [
        part._replace(rows=part.rows.view(-1, block.head_dim // 2, 2).mT.flatten())
        if role in ("query", "key")
        else part
        for role, part in zip(roles, target.parts, strict=True)
    ]
    return replace(target, parts=parts)


def _values(entry: TensorEntry) -> Tensor:
    with open_cursor(entry.path) as cursor:
        stored = np.frombuffer(cursor.read_at(entry.offset, entry.nbytes), np.uint8)
    try:
        values = gguf.dequantize(stored, gguf.GGMLQuantizationType[entry.type.name])
    except (KeyError, NotImplementedError) as error:
        raise LoadError(f"{entry.path} has {entry.type.name} tensors; convert it to F16") from error
    kind = torch.float16 if entry.type.name == "F16" else torch.float32
    return torch.tensor(values, dtype=kind).reshape(entry.shape)
