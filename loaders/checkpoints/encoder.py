"""The checkpoint of a BERT, RoBERTa or XLM-R encoder: its tensors, read by role."""

from collections.abc import Iterator, Mapping

from halfbyte.kernels.ops import Norm
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.families.bert import EncoderSpec
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.spec import LayerWeights
from halfbyte.loaders.tensors import TensorStore

BASES = ("bert.", "roberta.")  # a file saved with a head has one of them
ATTENTION = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
}
MLP = {"up": "intermediate.dense", "down": "output.dense"}
ATTENTION_NORM, MLP_NORM = "attention.output.LayerNorm", "output.LayerNorm"
INPUT_NORM = "embeddings.LayerNorm"
TENSORFLOW_NAMES = {"gamma": "weight", "beta": "bias"}
# Heads, which are read apart if at all, and counters that were saved with the weights.
SPARE = ("pooler.", "embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head.", "classifier.")


class EncoderCheckpoint(Checkpoint):
    spec: EncoderSpec

    def __init__(self, spec: EncoderSpec, source: Source, quantize_config: QuantizeConfig) -> None:
        super().__init__(source, quantize_config)
        self.spec, self.store, self.tied = spec, _with_torch_names(self.store), False
        self.base = next((base for base in BASES if f"{base}{INPUT_NORM}.weight" in self.store), "")
        self._find_linears(self.block_linears())
        rows = {
            "word": spec.vocab_size,
            "position": spec.position_offset + spec.max_position_embeddings,
            "token_type": spec.type_vocab_size,
        }
        self._tables = {
            kind: LinearName(f"{self.base}embeddings.{kind}_embeddings", count, spec.hidden_size)
            for kind, count in rows.items()
        }
        self.tables = {table: self._find_table(table) for table in self._tables.values()}
        self.head = self._tables["word"]
        self.token_table = self.head.name
        norms = list(self._norm_modules())
        for name in (f"{module}.{part}" for module in norms for part in ("weight", "bias")):
            self.store.expect(name, spec.hidden_size, dtypes=FLOAT_TYPES)
        spare = (*SPARE, *(self.base + name for name in SPARE))
        self._report_unused({*norms, *(table.name for table in self.tables)}, f"{self.base}encoder.", spare)

    @property
    def shares_table(self) -> bool:
        return False

    def full_name(self, name: str) -> str:
        return name

    def linears_by_layer(self) -> list[list[LinearName]]:
        """One group, since an encoder stays on one device."""
        layers = range(self.spec.num_hidden_layers)
        return [[linear for index in layers for linear in self._linears(index).values()]]

    def table(self, kind: str) -> Weight:
        """The embeddings of each word, position or token_type."""
        table = self._tables[kind]
        with self.store.naming_damage(table.name):
            return self.tables[table].read()

    def input_norm(self) -> Norm:
        return self._norm(self.base + INPUT_NORM)

    def layer(self, index: int) -> LayerWeights:
        linears = self._linears(index)

        def block(roles: Mapping[str, str], norm: str) -> BlockWeights:
            projections = {role: self.projection(linears[role]) for role in roles}
            return BlockWeights(self._norm(self._layer_prefix(index) + norm), projections, {})

        return LayerWeights(block(ATTENTION, ATTENTION_NORM), block(MLP, MLP_NORM))

    def _linears(self, index: int) -> dict[str, LinearName]:
        hidden, prefix = self.spec.hidden_size, self._layer_prefix(index)
        shapes = dict.fromkeys(ATTENTION, (hidden, hidden)) | dict(self.spec.mlp.linear_shapes(hidden))
        return {role: LinearName(prefix + name, *shapes[role]) for role, name in (ATTENTION | MLP).items()}

    def _layer_prefix(self, index: int) -> str:
        return f"{self.base}encoder.layer.{index}."

    def _norm_modules(self) -> Iterator[str]:
        yield self.base + INPUT_NORM
        for index in range(self.spec.num_hidden_layers):
            yield from (self._layer_prefix(index) + name for name in (ATTENTION_NORM, MLP_NORM))

    def _norm(self, module: str) -> Norm:
        weight, bias = self.vector(f"{module}.weight"), self.vector(f"{module}.bias")
        return Norm("layer", weight, bias, self.spec.norm_eps)


def _with_torch_names(store: TensorStore) -> TensorStore:
    """Google's own BERT files still name a norm's tensors as TensorFlow did."""
    parts = (name.rpartition(".") for name in store)
    renamed = {
        f"{module}.{last}": f"{module}.{TENSORFLOW_NAMES[last]}"
        for module, _, last in parts
        if last in TENSORFLOW_NAMES
    }
    return store.replacing(renamed, {new: store[old] for old, new in renamed.items()})
