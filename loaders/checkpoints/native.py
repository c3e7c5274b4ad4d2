"""The checkpoint of a model of one of the families: its tensors, read by role."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from halfbyte.kernels.ops import Norm, Projection
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.blocks import Block
from halfbyte.loaders.blocks.block import BlockWeights, Shapes
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.naming import TOWER_PREFIXES, fit_names
from halfbyte.loaders.families import Architecture
from halfbyte.loaders.families.family import Layout
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerInputWeights, LayerWeights, OutputWeights
from halfbyte.loaders.tensors import TensorStore

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix as the file holds it: one of a block's linears, or several fused."""

    linear: LinearName
    outputs: Mapping[str, int]  # how many each role has
    interleave: int

    def rows(self) -> dict[str, Tensor]:
        """Which of the matrix's outputs are each role's, in order."""
        turns = torch.arange(self.linear.out_features).view(self.interleave, -1)
        parts = turns.split([count // self.interleave for count in self.outputs.values()], dim=1)
        return {role: part.flatten() for role, part in zip(self.outputs, parts, strict=True)}


def block_matrices(layout: Layout, block: Block, shapes: Shapes, prefix: str = "") -> list[Matrix]:
    """The matrices in which a layout holds some of a block's linears. `prefix` is their layer's."""
    names, found = layout.blocks[type(block)], []
    for name, group in groupby(shapes, key=names.module):
        roles = list(group)
        outputs, inputs = {role: shapes[role][0] for role in roles}, shapes[roles[0]][1]
        linear = LinearName(prefix + name, sum(outputs.values()), inputs, layout.transposed)
        found.append(Matrix(linear, outputs, names.interleave.get(name, 1)))
    return found


class NativeCheckpoint(Checkpoint):
    """A Checkpoint that is also a WeightReader."""

    spec: DecoderSpec

    def __init__(
        self,
        architecture: Architecture,
        source: Source,
        quantize_config: QuantizeConfig,
        store: TensorStore | None = None,
    ) -> None:
        """`store` stands in for the source's tensors."""
        super().__init__(source, quantize_config)
        spec, layout, self.model_type = architecture
        self.family_layout = layout  # with every name that the family's files may use
        store, layout, self.base = fit_names(store or self.store, spec, layout)
        self.store, self.spec, self.layout = store, spec, layout
        self.steady_positions = spec.long_rotary.after if spec.long_rotary else None
        self.embedding_size = spec.word_embed_proj_dim or spec.hidden_size
        self._find_tensors()

    def _find_tensors(self) -> None:
        store, spec, layout = self.store, self.spec, self.layout
        # Writers keep either name of a tied pair.
        self.token_table, head = self.base + layout.tokens, layout.head
        retrieves = self.source.task != "generate"  # such a model needs no head, or has a classifier instead
        if retrieves and not any(name.startswith(f"{head}.") for name in store):
            self.layout = layout = replace(layout, tied=True)
        if layout.tied and not any(name.startswith(f"{head}.") and name != f"{head}.bias" for name in store):
            head = self.token_table
        elif layout.tied and f"{self.token_table}.weight" not in store:
            self.token_table = head
        self.head = LinearName(head, spec.vocab_size, self.embedding_size)
        self.tied = layout.tied

        layer_table, layer_projection = self._layer_input_matrices()
        outer = filter(None, (*self._embedding_projections(), layer_projection))
        modules = self._find_layers([*outer, self.head])
        self.tables = {
            table: self._find_table(table) for table in (*self._embeddings(), layer_table) if table
        }
        modules |= {layout.head, *(table.name for table in self.tables)}
        layers = f"{self.base}{layout.layers}."
        modules |= {"score"} if retrieves else set()
        self._report_unused(modules, layers, (*TOWER_PREFIXES, *(layers + name for name in layout.spare)))
        if self.quantization.format == "marlin":
            self._report_dropped_biases()

    def _find_layers(self, outer: list[LinearName]) -> set[str]:
        """Checks the layers' tensors, the norms and the `outer` linears. Gives the norms' modules."""
        store, spec, modules = self.store, self.spec, set()
        self._by_layer = [
            [matrix.linear for block in layer for matrix in self.matrices(index, block)]
            for index, layer in enumerate(spec.layers)
        ]
        small = [linear for layer in self.small_linears_by_layer() for linear in layer]
        self._find_linears([*self.block_linears(), *small, *outer])
        for name, shape in self._norm_tensors():
            store.expect(name, *shape, dtypes=FLOAT_TYPES)
            modules.add(name.rpartition(".")[0])
        for name, shape in self._block_tensors():
            # A convolution's taps are [channels, 1, taps].
            fits = [size for size in store[name].shape if size != 1] == [size for size in shape if size != 1]
            store.expect(name, *(store[name].shape if fits else shape), dtypes=FLOAT_TYPES)
            self._plain_tensors.add(name)
        return modules

    def full_name(self, name: str) -> str:
        is_whole = self.base or name.partition(".")[0] == self.layout.head
        return name if is_whole else self.layout.base + name

    def bias_name(self, linear: LinearName) -> str:
        return f"{self.layout.head if linear == self.head else linear.name}.bias"

    def matrices(self, index: int, block: Block) -> list[Matrix]:
        """The matrices of one of a layer's blocks, less the small ones, in the order of its roles."""
        return self._matrices(index, block, block.linear_shapes(self.spec.hidden_size))

    def small_matrices(self, index: int, block: Block) -> list[Matrix]:
        return self._matrices(index, block, block.small_shapes(self.spec.hidden_size))

    def linears_by_layer(self) -> list[list[LinearName]]:
        return [list(layer) for layer in self._by_layer]

    def small_linears_by_layer(self) -> list[list[LinearName]]:
        """Routers and the like: they are among `linears`, and stay as they are stored."""
        return [
            [matrix.linear for block in layer for matrix in self.small_matrices(index, block)]
            for index, layer in enumerate(self.spec.layers)
        ]

    def inputs(self) -> InputWeights:
        tokens, positions = self._embeddings()
        project_in, _ = self._embedding_projections()
        return InputWeights(
            tokens=self._table(tokens),
            positions=self._table(positions, self.layout.position_offset) if positions else None,
            project_in=self.projection(project_in) if project_in else None,
            layer_inputs=self._layer_inputs(),
        )

    def layer(self, index: int) -> LayerWeights:
        *blocks, last = (self._block(index, block) for block in self.spec.layers[index])
        if name := self._layer_scale(index):
            last = replace(last, stream_scale=float(self.vector(name)))
        return LayerWeights(*[*blocks, last])

    def outputs(self, head: Weight | None = None) -> OutputWeights:
        """`head` is the head's weight, if that has been read already."""
        _, project_out = self._embedding_projections()
        return OutputWeights(
            norm=self._norm(self.base + self.layout.final_norm) if self.layout.final_norm else None,
            project_out=self.projection(project_out) if project_out else None,
            head=self.projection(self.head, head),
        )

    def _matrices(self, index: int, block: Block, shapes: Shapes) -> list[Matrix]:
        return block_matrices(self.layout, block, shapes, self._layer_prefix(index))

    def _block(self, index: int, block: Block) -> BlockWeights:
        names, prefix = self.layout.blocks[type(block)], self._layer_prefix(index)
        norms, shapes = block.norm_widths(self.spec.hidden_size), block.tensor_shapes(self.spec.hidden_size)
        return BlockWeights(
            self._norm(prefix + names.norm) if names.norm else None,
            dict(self._projections(self.matrices(index, block))),
            {role: self._norm(prefix + names.norms[role], plain=names.plain_norms) for role in norms},
            dict(self._projections(self.small_matrices(index, block))),
            {role: self.vector(prefix + names.tensors[role]).reshape(shapes[role]) for role in shapes},
            self._norm(prefix + names.branch_norm) if names.branch_norm else None,
        )

    def _projections(self, matrices: list[Matrix]) -> Iterator[tuple[str, Projection]]:
        for matrix in matrices:
            whole = self.projection(matrix.linear)
            if len(matrix.outputs) == 1:
                yield next(iter(matrix.outputs)), whole
            else:
                yield from ((role, whole.select_outputs(rows)) for role, rows in matrix.rows().items())

    def _layer_scale(self, index: int) -> str | None:
        """The name of the number that multiplies a layer's output, if any layer has one."""
        if not self.layout.layer_scale:
            return None
        names = [self._layer_prefix(each) + self.layout.layer_scale for each in range(len(self.spec.layers))]
        return names[index] if any(name in self.store for name in names) else None

    def _layer_input_matrices(self) -> tuple[LinearName | None, LinearName | None]:
        """The table and the projection that give the layers' own inputs."""
        names, block = self.layout.layer_inputs, self.spec.layer_input
        if not names or not block:
            return None, None
        return (
            LinearName(self.base + names.table, names.rows, block.inputs.width),
            LinearName(self.base + names.projection, block.inputs.width, self.spec.hidden_size),
        )

    def _layer_inputs(self) -> LayerInputWeights | None:
        names, (table, projection) = self.layout.layer_inputs, self._layer_input_matrices()
        if not (names and table and projection):
            return None
        return LayerInputWeights(
            table=self._table(table),
            projection=self.projection(projection),
            norm=self._norm(self.base + names.norm),
        )

    def _report_dropped_biases(self) -> None:
        matrices = (matrix for block in self.spec.layers[0] for matrix in self.matrices(0, block))
        biased = [matrix.linear for matrix in matrices if self.layout.biased_role in matrix.outputs]
        if any(self.bias_name(linear) not in self.store for linear in biased):
            logger.warning(
                "%s has no biases, which Marlin's own converter drops; if the text is poor, convert it again",
                self.store.path,
            )

    def _layer_prefix(self, index: int) -> str:
        return f"{self.base}{self.layout.layers}.{index}."

    def _embedding_projections(self) -> tuple[LinearName | None, LinearName | None]:
        layout, hidden, narrow = self.layout, self.spec.hidden_size, self.embedding_size
        return (
            LinearName(self.base + layout.project_in, hidden, narrow) if layout.project_in else None,
            LinearName(self.base + layout.project_out, narrow, hidden) if layout.project_out else None,
        )

    def _embeddings(self) -> tuple[LinearName, LinearName | None]:
        """The tables of the tokens and of the positions, whose entries are a matrix's outputs."""
        spec, layout = self.spec, self.layout
        rows = spec.max_position_embeddings + layout.position_offset
        return (
            LinearName(self.token_table, spec.vocab_size, self.embedding_size),
            LinearName(self.base + layout.positions, rows, spec.hidden_size) if layout.positions else None,
        )

    def _norm_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and shapes of the norms."""
        spec, layout = self.spec, self.layout
        norms = [(self.base, layout.final_norm, spec.hidden_size)]
        if layout.layer_inputs and spec.layer_input:
            norms.append((self.base, layout.layer_inputs.norm, spec.layer_input.width))
        for index, layer in enumerate(spec.layers):
            for block in layer:
                names, prefix = layout.blocks[type(block)], self._layer_prefix(index)
                widths = block.norm_widths(spec.hidden_size)
                norms += [(prefix, name, spec.hidden_size) for name in (names.norm, names.branch_norm)]
                norms += [(prefix, names.norms[role], width) for role, width in widths.items()]
        for prefix, name, width in norms:
            if name and layout.affine_norms:
                yield f"{prefix}{name}.weight", (width,)
                if spec.norm_kind == "layer":
                    yield f"{prefix}{name}.bias", (width,)

    def _block_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and shapes of the layers' weights that are neither linears nor norms."""
        for index, layer in enumerate(self.spec.layers):
            for block in layer:
                names = self.layout.blocks[type(block)].tensors
                for role, shape in block.tensor_shapes(self.spec.hidden_size).items():
                    yield self._layer_prefix(index) + names[role], shape
            if name := self._layer_scale(index):
                yield name, (1,)

    def _table(self, table: LinearName, first_entry: int = 0) -> Weight:
        with self.store.naming_damage(table.name):
            weight, entries = self.tables[table].read(), slice(first_entry, None)
        return weight[entries] if isinstance(weight, Tensor) else weight.select_outputs(entries)

    def _norm(self, module: str, *, plain: bool = False) -> Norm:
        spec = self.spec
        if not self.layout.affine_norms:
            return Norm(spec.norm_kind, torch.ones(spec.hidden_size), None, spec.norm_eps)
        bias = self.vector(f"{module}.bias") if spec.norm_kind == "layer" else None
        weight = self.vector(f"{module}.weight") + (0.0 if plain else self.layout.norm_offset)
        return Norm(spec.norm_kind, weight, bias, spec.norm_eps)
