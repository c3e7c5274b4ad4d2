"""One copy of a model's weights, checked against its config and read by role."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from halfbyte.kernels.ops import Norm
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.families import Architecture
from halfbyte.loaders.families.family import Role
from halfbyte.loaders.formats.floats import require_finite, to_16_bits
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights, OutputWeights
from halfbyte.loaders.tensors import TensorStore

logger = logging.getLogger(__name__)


class NativeCheckpoint(Checkpoint):
    """A WeightSource, for a model of one of the families."""

    spec: DecoderSpec

    def __init__(
        self,
        architecture: Architecture,
        folder: Path,
        model_config: Config,
        store: TensorStore,
        config: QuantizeConfig,
    ) -> None:
        super().__init__(folder, model_config, store, config)
        spec, layout, self.model_type = architecture
        self.spec, self.layout = spec, layout
        self.base = layout.base if any(name.startswith(layout.base) for name in store) else ""
        self.embedding_size = spec.word_embed_proj_dim or spec.hidden_size

        # Writers keep either name of a tied pair.
        self.token_table, head = self.base + layout.tokens, layout.head
        if layout.tied and not any(name.startswith(f"{head}.") and name != f"{head}.bias" for name in store):
            head = self.token_table
        elif layout.tied and f"{self.token_table}.weight" not in store:
            self.token_table = head
        self.head = LinearName(head, spec.vocab_size, self.embedding_size)
        self.tied = layout.tied

        self._find_linears(self._all_linears())
        modules = {layout.head}
        for name, shape in self._plain_tensors():
            store.expect(name, *shape, dtypes=FLOAT_TYPES)
            modules.add(name.rpartition(".")[0])
        self._report_unused(modules, f"{self.base}{layout.layers}.")
        biased: Role | None = (
            "up" if spec.norm_kind == "layer" else "query" if self.model_type == "qwen2" else None
        )
        lacks_biases = biased and self.bias_name(self.layer_linears(0)[biased]) not in store
        if lacks_biases and self.quantization.format == "marlin":
            logger.warning(
                "%s has no biases, which Marlin's own converter drops; if the text is poor, convert it again",
                store.path,
            )

    def full_name(self, name: str) -> str:
        is_whole = self.base or name.partition(".")[0] == self.layout.head
        return name if is_whole else self.layout.base + name

    def bias_name(self, linear: LinearName) -> str:
        return f"{self.layout.head if linear == self.head else linear.name}.bias"

    def plain_bytes(self) -> int:
        spec = self.spec
        positions = spec.max_position_embeddings * spec.hidden_size if self.layout.positions else 0
        return 2 * (spec.vocab_size * self.embedding_size + positions)

    def layer_linears(self, index: int) -> dict[Role, LinearName]:
        """One layer's linears as the file names and shapes them, in the order in which they run."""
        spec = self.spec
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.num_attention_heads * spec.head_dim, spec.num_key_value_heads * spec.head_dim
        shapes = {
            "qkv": (queries + 2 * keys, hidden),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "output": (hidden, queries),
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "down": (hidden, inner),
        }
        return {
            role: LinearName(self._layer_prefix(index) + name, *shapes[role], self.layout.transposed)
            for role, name in self.layout.linears.items()
        }

    def block_linears(self) -> list[LinearName]:
        layers = range(self.spec.num_hidden_layers)
        return [linear for index in layers for linear in self.layer_linears(index).values()]

    def qkv_outputs(self) -> tuple[Tensor, ...]:
        """Which outputs of a fused QKV matrix are the queries, the keys and the values."""
        spec = self.spec
        heads = [spec.num_attention_heads, spec.num_key_value_heads, spec.num_key_value_heads]
        outputs = torch.arange(sum(heads) * spec.head_dim)
        if self.layout.qkv_by_head:
            return outputs.view(-1, 3, spec.head_dim).transpose(0, 1).flatten(1).unbind()
        return outputs.split([count * spec.head_dim for count in heads])

    def inputs(self) -> InputWeights:
        layout, positions = self.layout, None
        if layout.positions:
            positions = self._table(self.base + layout.positions)[layout.position_offset :]
        project_in, _ = self._embedding_projections()
        return InputWeights(
            tokens=self._table(self.token_table),
            positions=positions,
            project_in=self.projection(project_in) if project_in else None,
        )

    def layer(self, index: int) -> LayerWeights:
        parts = {role: self.projection(linear) for role, linear in self.layer_linears(index).items()}
        if fused := parts.get("qkv"):
            parts["query"], parts["key"], parts["value"] = (
                fused.select_outputs(rows) for rows in self.qkv_outputs()
            )
        layout, prefix = self.layout, self._layer_prefix(index)
        return LayerWeights(
            attention_norm=self._norm(prefix + layout.attention_norm),
            query=parts["query"],
            key=parts["key"],
            value=parts["value"],
            output=parts["output"],
            mlp_norm=self._norm(prefix + layout.mlp_norm),
            gate=parts.get("gate"),
            up=parts["up"],
            down=parts["down"],
            query_norm=self._norm(prefix + layout.query_norm) if layout.query_norm else None,
            key_norm=self._norm(prefix + layout.key_norm) if layout.key_norm else None,
        )

    def outputs(self) -> OutputWeights:
        _, project_out = self._embedding_projections()
        return OutputWeights(
            norm=self._norm(self.base + self.layout.final_norm) if self.layout.final_norm else None,
            project_out=self.projection(project_out) if project_out else None,
            head=self.projection(self.head),
        )

    def _layer_prefix(self, index: int) -> str:
        return f"{self.base}{self.layout.layers}.{index}."

    def _embedding_projections(self) -> tuple[LinearName | None, LinearName | None]:
        layout, hidden, narrow = self.layout, self.spec.hidden_size, self.embedding_size
        return (
            LinearName(self.base + layout.project_in, hidden, narrow) if layout.project_in else None,
            LinearName(self.base + layout.project_out, narrow, hidden) if layout.project_out else None,
        )

    def _all_linears(self) -> Iterator[LinearName]:
        for index in range(self.spec.num_hidden_layers):
            yield from self.layer_linears(index).values()
        yield from filter(None, (*self._embedding_projections(), self.head))

    def _plain_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and shapes of the embeddings and the norms."""
        spec, layout = self.spec, self.layout
        yield f"{self.token_table}.weight", (spec.vocab_size, self.embedding_size)
        if layout.positions:
            rows = spec.max_position_embeddings + layout.position_offset
            yield f"{self.base}{layout.positions}.weight", (rows, spec.hidden_size)
        norms = [(self.base, layout.final_norm, spec.hidden_size)]
        for prefix in map(self._layer_prefix, range(spec.num_hidden_layers)):
            norms += [(prefix, name, spec.hidden_size) for name in (layout.attention_norm, layout.mlp_norm)]
            norms += [(prefix, name, spec.head_dim) for name in (layout.query_norm, layout.key_norm)]
        for prefix, name, width in norms:
            if name and layout.affine_norms:
                yield f"{prefix}{name}.weight", (width,)
                if spec.norm_kind == "layer":
                    yield f"{prefix}{name}.bias", (width,)

    def _table(self, module: str) -> Tensor:
        with self.store.naming_damage(module):
            return to_16_bits(require_finite(self.store[f"{module}.weight"].read()))

    def _norm(self, module: str) -> Norm:
        spec = self.spec
        if not self.layout.affine_norms:
            return Norm(spec.norm_kind, torch.ones(spec.hidden_size), None, spec.norm_eps)
        bias = self.vector(f"{module}.bias") if spec.norm_kind == "layer" else None
        return Norm(spec.norm_kind, self.vector(f"{module}.weight"), bias, spec.norm_eps)
