"""An adapter as the peft package saves it: adapter_config.json, and a pair of matrices for each module."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import regex

from halfbyte.kernels.adapter import LowRank
from halfbyte.loaders.adapters import sites
from halfbyte.loaders.adapters.target import Target, Targets, placed_blocks
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.tensors import TensorStore

PREFIX = "base_model.model."
# What a module's name starts with depends on the class that held the decoder.
WRAPPERS = regex.compile(r"^((model|language_model|text_model|transformer|gpt_neox|decoder)\.)*")
PAIR = regex.compile(r"(.+)\.lora_([AB])(\.[^.]+)?\.weight")  # a trainer's own save has the adapter's name
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained token embeddings",
    "lora_bias": "trained biases",
    "target_parameters": "updates of routed experts or of other bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# The other ways to start training, such as PiSSA and OLoRA, take the first A and B out of the base's weights.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "loftq")
PATTERN_SECONDS = 0.2
MERGE = "merge it into its base with peft's merge_and_unload, and load that model"


def read_peft(config_file: Path, weights_file: Path) -> Iterator[tuple[str, LowRank]]:
    """Each module's update, by its name without `WRAPPERS`."""
    config = Config.read(config_file)
    _refuse_variants(config_file, config)
    store = TensorStore(weights_file, [weights_file])
    pairs: dict[str, dict[str, str]] = defaultdict(dict)
    for name in store:
        if match := PAIR.fullmatch(name.removeprefix(PREFIX)):
            pairs[match[1]][match[2]] = name
        elif "lora_embedding" in name:
            raise LoadError(
                f"{weights_file} changes the embeddings ({name}), which is not supported; {MERGE}"
            )
    for name in store:
        # Beside an update of the head, peft saves the base's own head and embeddings, which were not trained.
        if not PAIR.fullmatch(name) and not name.endswith(".base_layer.weight"):
            raise LoadError(f"{weights_file} has {name}, which is no part of a plain LoRA; {MERGE}")
    for module, names in pairs.items():
        if len(names) < 2:
            raise LoadError(f"{weights_file} lacks one of lora_A and lora_B for {module}; save it again")
        a, b = store[names["A"]].read(), store[names["B"]].read()
        rank = max(1, a.shape[0] if a.ndim else 0)  # which is what `r` and `rank_pattern` gave it
        scale = _alpha(config_file, config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        yield WRAPPERS.sub("", module), LowRank(a, b, scale)


def peft_targets(checkpoint: Checkpoint) -> Targets:
    named = _native(checkpoint) if isinstance(checkpoint, NativeCheckpoint) else _modules(checkpoint)
    targets = defaultdict(list)
    for name, target in named:
        targets[WRAPPERS.sub("", name)].append(target)
    return targets


def _modules(checkpoint: Checkpoint) -> Iterator[tuple[str, Target]]:
    """On the transformers path, a linear's site is its module's name."""
    from halfbyte.loaders.checkpoints.transformers_path.checkpoint import TransformersCheckpoint

    assert isinstance(checkpoint, TransformersCheckpoint)
    for module, linear in checkpoint.linear_modules.items():
        yield module, Target.whole(module, linear.out_features, linear.in_features)


def _native(checkpoint: NativeCheckpoint) -> Iterator[tuple[str, Target]]:
    """Under all of the family's names, since a quantized base may have split what was trained fused."""
    spec, layout, narrow = checkpoint.spec, checkpoint.family_layout, checkpoint.embedding_size
    yield layout.head, Target.whole(sites.HEAD, spec.vocab_size, narrow)
    if layout.project_in and layout.project_out:
        yield layout.project_in, Target.whole(sites.PROJECT_IN, spec.hidden_size, narrow)
        yield layout.project_out, Target.whole(sites.PROJECT_OUT, narrow, spec.hidden_size)
    if layout.layer_inputs and spec.layer_input:
        width = spec.layer_input.inputs.width
        yield layout.layer_inputs.projection, Target.whole(sites.LAYER_INPUTS, width, spec.hidden_size)
    for placed in placed_blocks(spec):
        names = layout.blocks[type(placed.block)]
        for others in ({}, *names.alternatives):
            spelled = replace(names, linears={**names.linears, **others})
            for name, roles in groupby(placed.shapes, key=spelled.module):
                if not others or name in others.values():
                    target = placed.target(list(roles), names.interleave.get(name, 1))
                    yield f"{layout.layers}.{placed.layer}.{name}", target


def _refuse_variants(path: Path, config: Config) -> None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise LoadError(f"{path} has the peft_type {kind!r:.40}, and only LORA is supported; {MERGE}")
    for key, feature in UNSUPPORTED.items():
        if config.get(key):
            raise LoadError(f"{path} sets {key}, and halfbyte does not support {feature}; {MERGE}")
    if (bias := config.get("bias") or "none") != "none":
        raise LoadError(
            f"{path} sets bias to {bias!r:.40}, and halfbyte does not support trained biases; {MERGE}"
        )
    if (start := config.get("init_lora_weights")) not in PLAIN_STARTS:
        raise LoadError(
            f"{path} sets init_lora_weights to {start!r:.40}, which changed the base's own weights; "
            "save it as a plain LoRA with peft's path_initial_model_for_weight_conversion"
        )


def _alpha(path: Path, config: Config, module: str) -> float:
    patterns, alpha = config.get("alpha_pattern") or {}, config.get("lora_alpha")
    if not isinstance(patterns, dict):
        raise LoadError(f"{path}: alpha_pattern should map modules to numbers")
    if (key := next((key for key in patterns if _matches(path, key, module)), None)) is not None:
        alpha = patterns[key]
    return _number(path, alpha)


def _matches(path: Path, pattern: str, module: str) -> bool:
    """As peft reads a pattern: a regular expression for the name's last parts."""
    try:
        return bool(regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=PATTERN_SECONDS))
    except (regex.error, TimeoutError, RecursionError) as error:
        raise LoadError(
            f"{path}: alpha_pattern has {pattern!r:.80}, which cannot be matched: {error}"
        ) from error


def _number(path: Path, alpha: Any) -> float:
    if type(alpha) not in (int, float) or not abs(alpha) < 1e9:
        raise LoadError(f"{path}: lora_alpha and alpha_pattern take numbers, and not {alpha!r:.40}")
    return float(alpha)
