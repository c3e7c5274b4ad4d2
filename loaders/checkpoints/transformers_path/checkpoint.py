"""The checkpoint of a model with no family, checked against the modules that transformers builds for it."""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.transformers_path import experts
from halfbyte.loaders.checkpoints.transformers_path.dry_run import DryRun
from halfbyte.loaders.checkpoints.transformers_path.meta_model import (
    TransformersSpec,
    build_meta_model,
    describe,
    failure,
)
from halfbyte.loaders.checkpoints.transformers_path.names import FileNames
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.floats import require_finite, to_16_bits
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.sources.source import Source

ROUTERS = ("gate", "router", "shared_expert_gate")  # linears that quantizers leave alone
READ_DIRECTLY = ("dt_proj",)  # linears whose weights their model reads, and which therefore stay torch's
PLAIN_SUBCLASSES = ("FalconLinear", "ErgoLinearWithFP32Output")  # their own forward passes change nothing
LARGE_TABLES = ("ngram_embedding", "embed_tokens_per_layer")  # held in 16 bits, as the tokens' table is


class TransformersCheckpoint(Checkpoint):
    """A Checkpoint that maps the names of a meta model's modules and tensors to the file's."""

    spec: TransformersSpec

    def __init__(self, hf_config: Any, source: Source, quantize_config: QuantizeConfig) -> None:
        super().__init__(source, quantize_config)
        store = self.store
        self.hf_config = hf_config
        model = build_meta_model(hf_config)
        self._names = FileNames(store, model)
        # By a module of experts, the tensors in which the file stacks them, and whether those are transposed.
        self._stacks: dict[str, tuple[dict[str, str], bool]] = {}
        self._separate_experts(model)

        names = {module: name for name, module in model.named_modules()}
        if not _is_plain_linear(model.get_output_embeddings()):
            raise LoadError(
                f"{self.name} has an output head that is not a linear, which halfbyte does not run"
            )
        self.head_module = names[model.get_output_embeddings()]
        self.token_module = names[model.get_input_embeddings()]
        self.table_modules = {
            self.token_module,
            *(one for one in names.values() if one.endswith(LARGE_TABLES)),
        }
        self.tied = bool(getattr(hf_config, "tie_word_embeddings", False))
        self.token_table, head = self._names.of(self.token_module), self._names.of(self.head_module)
        self._is_bare = self._names.base + self.token_table == self.token_module
        self._head_bias = self._names.of(f"{self.head_module}.bias")
        if self._head_bias not in store:
            self._head_bias = f"{head}.bias"
        if self.tied and not any(name.startswith(f"{head}.") and name != self._head_bias for name in store):
            head = self.token_table
        elif self.tied and self.token_table not in self._names:
            self.token_table = head

        self.linear_modules: dict[str, LinearName] = {}
        self.stacked_modules: dict[str, LinearName] = {}  # the experts' linears that are in `_stacks`
        for module, name in names.items():
            if (_is_plain_linear(module) or isinstance(module, Conv1D)) and not name.endswith(READ_DIRECTLY):
                transposed = isinstance(module, Conv1D)
                outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
                if name.rsplit(".", 2)[0] in self._stacks:
                    self.stacked_modules[name] = LinearName(name, outputs, inputs)
                else:
                    in_file = head if name == self.head_module else self._names.of(name)
                    self.linear_modules[name] = LinearName(in_file, outputs, inputs, transposed)
        self.head = self.linear_modules[self.head_module]
        self._find_linears(self.linear_modules.values())
        self.plain_tensors = self._check_plain_tensors(model)  # the file's pieces, by the meta model's names
        self._report_unused(self._used_modules(), re.split(r"(?<=\.)\d+\.", self.block_linears()[0].name)[0])

        family = source.config.text("model_type")
        self.spec = describe(hf_config, family, self.head.out_features, lambda: self.dry_run.cache_shape)
        rope = getattr(hf_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            self.steady_positions = rope["original_max_position_embeddings"]

    @cached_property
    def dry_run(self) -> DryRun:
        linears = self.linear_modules | self.stacked_modules
        model = self.meta_model(self.hf_config)
        try:
            return DryRun(model, {name: linear.out_features for name, linear in linears.items()})
        except Exception as error:
            raise self.run_failure(error) from error

    def run_failure(self, error: Exception) -> LoadError:
        return failure(f"{self.name} does not run through transformers with halfbyte's linears", error)

    def meta_model(self, hf_config: Any) -> Any:
        model = build_meta_model(hf_config)
        self._separate_experts(model)
        return model

    def linears_by_layer(self) -> list[list[LinearName]]:
        """All in one group, since the model stays on one device."""
        inside = (linear for linear in self.linears if re.search(r"\.\d+\.", linear.name))
        return [[linear for linear in inside if linear.name.rpartition(".")[2] not in ROUTERS]]

    def stacked_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each of `stacked_modules` with its weight. One stack is in memory at a time."""
        for module, (stacks, transposed) in self._stacks.items():
            for key, stored in stacks.items():
                with self.store.naming_damage(stored):
                    stack = to_16_bits(require_finite(self.store[stored].read()))
                for index, weight in enumerate(stack.mT if transposed else stack):
                    yield f"{module}.{index}.{key}", weight.clone(memory_format=torch.contiguous_format)

    def full_name(self, name: str) -> str:
        is_whole = not self._is_bare or name.startswith(f"{self.head_module}.")
        return name if is_whole else self._names.base + name

    def bias_name(self, linear: LinearName) -> str:
        return self._head_bias if linear == self.head else f"{linear.name}.bias"

    def plain_bytes(self) -> int:
        """The memory of the large tables and stacked experts in 16 bits, and of the other tensors in 32."""
        stacked = sum(linear.out_features * linear.in_features for linear in self.stacked_modules.values())
        return 2 * stacked + sum(
            (2 if name.rpartition(".")[0] in self.table_modules else 4) * math.prod(self.store[piece].shape)
            for name, pieces in self.plain_tensors.items()
            for piece in pieces
        )

    def _separate_experts(self, model: Any) -> None:
        for name, module in list(model.named_modules()):
            if not (name.endswith("experts") and (own := experts.stack_names(module))):
                continue
            namings = experts.GATED_NAMINGS if own[0] == "gate_up_proj" else experts.UNGATED_NAMINGS
            apart = (one for one in namings if self._names.of(f"{name}.0.{one[0]}") in self._names)
            if naming := next(apart, None):
                model.set_submodule(name, experts.Experts(module, naming))
            elif experts.follows_interface(module):
                stacks = {key: self._names.of(f"{name}.{key}") for key in own}
                for key, stored in stacks.items():
                    self.store.expect(stored, *getattr(module, key).shape, dtypes=FLOAT_TYPES)
                self._stacks[name] = stacks, module.is_transposed
                model.set_submodule(name, experts.Experts(module, own))

    def _check_plain_tensors(self, model: Any) -> dict[str, tuple[str, ...]]:
        """The file's names for each tensor that is no linear's.

        A buffer that the file lacks keeps the value that it was built with.
        """
        found, store = {}, self.store
        for name, tensor in model.state_dict().items():
            module, is_table = name.rpartition(".")[0], name == f"{self.token_module}.weight"
            if module in self.linear_modules or module in self.stacked_modules:
                continue
            pieces = (f"{self.token_table}.weight",) if is_table else self._names.pieces(name)
            if not tensor.is_meta and pieces[0] not in store:
                continue
            dtypes = FLOAT_TYPES if tensor.is_meta else [store[pieces[0]].dtype]
            if len(pieces) == 1:
                store.expect(pieces[0], *tensor.shape, dtypes=dtypes)
            else:
                shapes = [(*store[piece].shape[:1], *tensor.shape[1:]) for piece in pieces]
                for piece, shape in zip(pieces, shapes, strict=True):
                    store.expect(piece, *shape, dtypes=dtypes)
                if sum(shape[0] for shape in shapes) != len(tensor):
                    raise store.mismatch(pieces[-1], f"{len(tensor)} rows in all its {len(pieces)} pieces")
            found[name] = pieces
        return found

    def _used_modules(self) -> set[str]:
        """With the layers after the last, which only guess further tokens and which transformers skips."""
        names = [self._head_bias, *(piece for pieces in self.plain_tensors.values() for piece in pieces)]
        names += [stored for stacks, _ in self._stacks.values() for stored in stacks.values()]
        guessing = self.source.config.get("num_nextn_predict_layers")
        first = self.hf_config.get_text_config().num_hidden_layers
        spare = range(first, first + (guessing if isinstance(guessing, int) else 0))
        for name in self.store:
            if (layer := re.search(r"\.layers\.(\d+)\.", name)) and int(layer[1]) in spare:
                names.append(name)
        return {name.rpartition(".")[0] for name in names}


def _is_plain_linear(module: Any) -> bool:
    """Some routers are linears that do more, and so stay torch's."""
    kind = type(module)
    return isinstance(module, nn.Linear) and (
        kind.forward is nn.Linear.forward or kind.__name__ in PLAIN_SUBCLASSES
    )
