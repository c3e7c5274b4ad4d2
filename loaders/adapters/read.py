"""Reads an adapter for one base model, or says why it does not fit."""

import re
from collections.abc import Iterable

import torch

from halfbyte.kernels.adapter import Adapter, LowRank
from halfbyte.loaders.adapters.gguf import gguf_targets, read_gguf
from halfbyte.loaders.adapters.peft import peft_targets, read_peft
from halfbyte.loaders.adapters.target import Targets
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.sources.local.adapters import LocalAdapter

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MOST_RANK = 2048
UNSUPPORTED = {
    "routed experts": re.compile(r"\bexperts\b|_exps\b"),
    "the embeddings": re.compile(r"^token_embd"),
    "a tower for pictures or sound": re.compile(r"vis(ion|ual)|audio|multi_modal|connector|^(v|a|mm)\."),
}


def read_adapter(adapter: LocalAdapter, base: Checkpoint, key: bytes) -> Adapter:
    if adapter.path.is_dir():
        return Adapter(key, _fitted(adapter, base.name, read_peft(*adapter.files), peft_targets(base)))
    if not isinstance(base, NativeCheckpoint):
        raise LoadError(
            f"{base.name} runs through transformers, and takes no GGUF adapter; give the PEFT folder"
        )
    header = read_header(adapter.path)
    return Adapter(
        key, _fitted(adapter, base.name, read_gguf(header), gguf_targets(base, header.architecture))
    )


def _fitted(
    adapter: LocalAdapter, base: str, updates: Iterable[tuple[str, LowRank]], targets: Targets
) -> dict[str, LowRank]:
    fitted: dict[str, LowRank] = {}
    for name, update in updates:
        a, b, _ = update
        if name not in targets:
            if b.dtype in FLOATS and not b.any():  # it was never trained, as a tower's is not by text
                continue
            for what, pattern in UNSUPPORTED.items():
                if pattern.search(name):
                    raise LoadError(
                        f"{adapter.name} changes {what} ({name:.200}), which halfbyte does not support"
                    )
            raise _misfit(adapter, base, f"it changes {name:.200}, which is no linear of that model")
        _check_pair(adapter, name, update)
        shape, shapes = (len(b), a.shape[1]), [(one.outputs, one.inputs) for one in targets[name]]
        if shape not in shapes:
            raise _misfit(adapter, base, f"its {name} is {list(shape)}, and the model's is {list(shapes[0])}")
        parts = dict(targets[name][shapes.index(shape)].cut(update))
        if not fitted.keys().isdisjoint(parts):
            raise LoadError(f"{adapter.name} has two updates for {name}; save it again")
        fitted |= parts
    if not fitted:
        raise LoadError(f"{adapter.files[-1]} holds no LoRA weights for the decoder; save it again")
    return fitted


def _check_pair(adapter: LocalAdapter, name: str, update: LowRank) -> None:
    (a, b, scale), path = update, adapter.files[-1]
    if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not 1 <= len(a) <= MOST_RANK:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise LoadError(
            f"{path}: the A and B of {name} are {shapes}, and share no rank from 1 to {MOST_RANK}"
        )
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        raise LoadError(f"{path}: {name} is stored as {a.dtype} and {b.dtype}; save it in 16 or 32 bits")
    if not (a.isfinite().all() and (b.float() * scale).isfinite().all()):
        raise LoadError(f"{path}: {name} has values that are not finite; its training may have diverged")


def _misfit(adapter: LocalAdapter, base: str, reason: str) -> LoadError:
    stated = adapter.stated_base()
    advice = f"it was trained on {stated}" if stated else "use the model that it was trained on"
    return LoadError(f"The adapter {adapter.name} does not fit {base}: {reason}; {advice}")
