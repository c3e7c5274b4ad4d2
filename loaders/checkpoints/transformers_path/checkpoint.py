"""The checkpoint of a model with no family, checked against the modules that transformers builds for it."""

import math
import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.transformers_path.experts import NAMINGS, Experts, is_plain_mixture
from halfbyte.loaders.checkpoints.transformers_path.meta_model import (
    TransformersSpec,
    build_meta_model,
    describe,
)
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.sources.source import Source

ROUTERS = ("gate", "router", "shared_expert_gate")  # linears that quantizers leave alone
# Where a model that also sees images keeps its text decoder.
TEXT_PREFIXES = ("language_model.model.", "model.language_model.")


class TransformersCheckpoint(Checkpoint):
    """A Checkpoint that maps the names of a meta model's modules and tensors to the file's."""

    spec: TransformersSpec

    def __init__(self, hf_config: Any, source: Source, quantize_config: QuantizeConfig) -> None:
        super().__init__(source, quantize_config)
        store = self.store
        self.hf_config = hf_config
        self._file_names = {name[: match.start()] for name in store for match in re.finditer(r"\.|$", name)}
        model = build_meta_model(hf_config)
        self._base = f"{model.base_model_prefix}."
        self._prefix = next((one for one in (*TEXT_PREFIXES, self._base) if one[:-1] in self._file_names), "")
        self._separate_experts(model)

        names = {module: name for name, module in model.named_modules()}
        if not isinstance(model.get_output_embeddings(), nn.Linear):
            raise LoadError(
                f"{self.name} has an output head that is not a linear, which halfbyte does not run"
            )
        self.head_module = names[model.get_output_embeddings()]
        self.token_module = names[model.get_input_embeddings()]
        self.tied = bool(getattr(hf_config, "tie_word_embeddings", False))
        self.token_table, head = self._file_name(self.token_module), self._file_name(self.head_module)
        self._head_bias = f"{head}.bias"
        if self.tied and not any(name.startswith(f"{head}.") and name != self._head_bias for name in store):
            head = self.token_table
        elif self.tied and self.token_table not in self._file_names:
            self.token_table = head

        self.linear_modules: dict[str, LinearName] = {}
        for module, name in names.items():
            if isinstance(module, nn.Linear | Conv1D):
                transposed = isinstance(module, Conv1D)
                outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
                in_file = head if name == self.head_module else self._file_name(name)
                self.linear_modules[name] = LinearName(in_file, outputs, inputs, transposed)
        self.head = self.linear_modules[self.head_module]
        self._find_linears(self.linear_modules.values())
        self.plain_tensors = self._check_plain_tensors(model)  # the file's names, by the meta model's
        used = {name.rpartition(".")[0] for name in [*self.plain_tensors.values(), self._head_bias]}
        self._report_unused(used, re.split(r"(?<=\.)\d+\.", self.block_linears()[0].name)[0])

        self.spec = describe(hf_config, source.config.text("model_type"), self.head.out_features)
        rope = getattr(hf_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            self.steady_positions = rope["original_max_position_embeddings"]

    def meta_model(self, hf_config: Any) -> Any:
        model = build_meta_model(hf_config)
        self._separate_experts(model)
        return model

    def linears_by_layer(self) -> list[list[LinearName]]:
        """All in one group, since the model stays on one device."""
        inside = (linear for linear in self.linears if re.search(r"\.\d+\.", linear.name))
        return [[linear for linear in inside if linear.name.rpartition(".")[2] not in ROUTERS]]

    def full_name(self, name: str) -> str:
        return name if self._prefix or name.startswith(f"{self.head_module}.") else self._base + name

    def bias_name(self, linear: LinearName) -> str:
        return self._head_bias if linear == self.head else f"{linear.name}.bias"

    def plain_bytes(self) -> int:
        """The memory of the token embeddings in 16 bits, and of the other plain tensors in 32."""
        sizes = {name: math.prod(self.store[name].shape) for name in self.plain_tensors.values()}
        return 4 * sum(sizes.values()) - 2 * sizes[f"{self.token_table}.weight"]

    def _file_name(self, name: str) -> str:
        """The file's spelling of a meta model's name, or the usual one if the file has none."""
        if name.startswith(self._base):
            name = self._prefix + name.removeprefix(self._base)
        spellings = (name, name.replace(".mlp.", ".block_sparse_moe."), f"language_model.{name}")
        return next((one for one in spellings if one in self._file_names), name)

    def _separate_experts(self, model: Any) -> None:
        for name, module in list(model.named_modules()):
            if name.endswith("experts") and is_plain_mixture(module):
                for naming in NAMINGS:
                    if self._file_name(f"{name}.0.{naming[0]}") in self._file_names:
                        model.set_submodule(name, Experts(module, naming))

    def _check_plain_tensors(self, model: Any) -> dict[str, str]:
        """The file's name for each tensor that is no linear's.

        A buffer that the file lacks keeps the value that it was built with.
        """
        found = {}
        for name, tensor in model.state_dict().items():
            module = name.rpartition(".")[0]
            in_file = (
                f"{self.token_table}.weight"
                if name == f"{self.token_module}.weight"
                else self._file_name(name)
            )
            if module not in self.linear_modules and (tensor.is_meta or in_file in self.store):
                dtypes = FLOAT_TYPES if tensor.is_meta else [self.store[in_file].dtype]
                self.store.expect(in_file, *tensor.shape, dtypes=dtypes)
                found[name] = in_file
        return found
