"""A checkpoint: a source whose tensors are known to fit its config, whatever its architecture."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from halfbyte.kernels.ops import Projection
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats import awq, find_linear, floats, ggml
from halfbyte.loaders.formats.floats import require_finite
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.ggml_types import GGML_TYPES
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.spec import ModelShape

logger = logging.getLogger(__name__)

# What was saved with the weights but is none: rotary frequencies, causal masks, an 8-bit cache's scales.
STRAY_TENSOR = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|masked_bias|attention\.bias|attn\.(bias|causal_mask|embed_positions)"
    r"|(self_)?attn\.(k|v|kv)_scale)"
)

FLOAT_NAMES = frozenset(one.name for one in GGML_TYPES.values() if not one.quantized)


@dataclass(frozen=True, slots=True)
class Quantization:
    """What most of a model's layers have."""

    format: str
    bits: int  # 16 for floats
    group_size: int | None  # -1 is per-channel; None for floats
    act_order: bool = False
    file_type: str | None = None  # a GGUF's name for its mix of types, whose digit is then `bits`
    table: bool = False  # rounded while loading to a table's values, and not with zero-points

    def __str__(self) -> str:
        if self.group_size is None:
            return "unquantized"
        if self.file_type:
            return f"GGUF {self.file_type}"
        groups = "per-channel" if self.group_size == -1 else f"group size {self.group_size}"
        return f"{self.bits}-bit{' table' * self.table}, {groups}"


class Checkpoint(ABC):
    """A model's linears, each in its own format, and its other tensors.

    Creating one checks every tensor's presence and shape, and reads no matrix.
    """

    spec: ModelShape
    head: LinearName
    token_table: str  # the module of the token embeddings
    tied: bool  # the head is the token embeddings
    steady_positions: int | None = None  # a longer context changes the results for short prompts too

    def __init__(self, source: Source, quantize_config: QuantizeConfig) -> None:
        self.source = source
        self.name = source.name
        self.store = source.tensors
        self.tables: dict[LinearName, LazyLinear] = {}  # the embeddings that a backend looks up
        self._quantize_config = quantize_config
        self._plain_tensors: set[str] = set()  # used as they are, even if they lie in a linear's module

    @property
    def format(self) -> str:
        return self.source.format or self.quantization.format

    @abstractmethod
    def linears_by_layer(self) -> list[list[LinearName]]:
        """The layers' linears, in the groups that can be placed on different devices."""

    def block_linears(self) -> list[LinearName]:
        """Every layer's linears: the ones that are quantized in a quantized model."""
        return [linear for layer in self.linears_by_layer() for linear in layer]

    @abstractmethod
    def full_name(self, name: str) -> str:
        """A tensor's or module's name with the prefix that a file saved from the bare decoder omits."""

    def plain_bytes(self) -> int:
        """The memory that whatever is large and is not among `linears` or `tables` takes once loaded."""
        return 0

    def bias_name(self, linear: LinearName) -> str:
        return f"{linear.name}.bias"

    @cached_property
    def biased_roles(self) -> set[str]:
        """The biases, with their layers' numbers left out, that are more than zeros in some layer."""
        names = (name for name in map(self.bias_name, self.linears) if name in self.store)
        return {_role(name) for name in names if self.store[name].read().any()}

    def has_real_bias(self, linear: LinearName) -> bool:
        return _role(self.bias_name(linear)) in self.biased_roles

    @property
    def shares_table(self) -> bool:
        """Whether the head can be the token table itself. A folder's is apart, since it may be rounded."""
        return self.store.keeps_types and self.head.name == self.token_table

    def projection(self, linear: LinearName, weight: Weight | None = None) -> Projection:
        """`weight` is the linear's, if that has been read already."""
        if weight is None:
            with self.store.naming_damage(linear.name):
                weight = self.linears[linear].read()
        bias = self.vector(name) if (name := self.bias_name(linear)) in self.store else None
        # Many writers store zeros for a layer that has no bias.
        return Projection(weight, bias if bias is not None and bias.any() else None)

    def is_plain(self, name: str) -> bool:
        """Whether a tensor's stored values are its values, as those of a GGUF's matrix may not be."""
        scaled = name.endswith(".weight") and f"{name.removesuffix('.weight')}.scale" in self.store
        return not (self.store.keeps_types and (self.store[name].ggml_type or scaled))

    def tensor(self, name: str) -> Weight:
        """A tensor in the shape and the precision that it is stored in."""
        if self.is_plain(name):
            return self.store[name].read()
        outputs, inputs = self.store[name].shape
        matrix = LinearName(name.removesuffix(".weight"), outputs, inputs)
        with self.store.naming_damage(name):
            return find_linear(self.store, matrix, self._quantize_config).read()

    def vector(self, name: str) -> Tensor:
        with self.store.naming_damage(name):
            return require_finite(self.store[name].read().float())

    def other_tensors(self) -> Iterator[str]:
        """The tensors that `projection` does not cover, less the strays."""
        modules = {linear.name for linear in self.linears} | self._folded
        for name in self.store:
            is_linear = name.rpartition(".")[0] in modules and name not in self._plain_tensors
            if not is_linear and not STRAY_TENSOR.fullmatch(name):
                yield name

    def parameters(self) -> int:
        """How many parameters the model has. A tied head counts once."""
        names = set(self.other_tensors()) | {
            self.bias_name(one) for one in self.linears if self.has_real_bias(one)
        }
        if self.tied:
            names.discard(f"{self.token_table}.weight")
        in_linears = sum(linear.out_features * linear.in_features for linear in self.linears)
        return in_linears + sum(math.prod(self.store[name].shape) for name in names)

    def _find_linears(self, linears: Iterable[LinearName]) -> None:
        self.linears = {linear: find_linear(self.store, linear, self._quantize_config) for linear in linears}
        self._folded = awq.fold_activation_scales(self.store, self.linears)
        self.quantization = self._usual_quantization()
        self._check_groups()
        self._check_biases()

    def _find_table(self, table: LinearName) -> LazyLinear:
        """Of the quantized formats, only a GGUF's suit a lookup."""
        store, config = self.store, self._quantize_config
        if any(f"{table.name}.{suffix}" in store for suffix in ("qweight", "weight_packed")):
            raise LoadError(
                f"{store.path}: the embeddings {table.name} are quantized; "
                "choose a copy of the model that leaves them as floats, or a GGUF"
            )
        store[f"{table.name}.weight"]  # refuses a file without it
        found = ggml.find(store, table, config) or floats.find(store, table, config)
        assert found
        return found

    def _check_groups(self) -> None:
        """Refuses a layer whose groups differ from the rest, in formats where only the scales give them."""
        size = self.quantization.group_size or -1
        scales = {"marlin": "s"} | (
            {"compressed-tensors": "weight_scale"} if len(self._quantize_config.schemes) == 1 else {}
        )
        for linear, found in self.linears.items():
            expected = -1 if size >= linear.in_features else size
            if found.format in scales and found.group_size != expected:
                raise self.store.mismatch(f"{linear.name}.{scales[found.format]}", f"group size {size}")

    def _check_biases(self) -> None:
        """Refuses a bias that only some layers have."""
        for linear in self.linears:
            name = self.bias_name(linear)
            if name in self.store or _role(name) in self.biased_roles:
                self.store.expect(name, linear.out_features, dtypes=FLOAT_TYPES)

    def _report_unused(self, used: set[str], layers_prefix: str, spare: tuple[str, ...] = ()) -> None:
        """Refuses spare tensors inside the layers, which mean another architecture, and warns of others.

        `used` has modules, and `spare` says how the names begin of those that are known to have no use.
        """
        others = (name for name in self.other_tensors() if name not in self._plain_tensors)
        unused = [
            name for name in others if name.rpartition(".")[0] not in used and not name.startswith(spare)
        ]
        for name in unused:
            if name.startswith(layers_prefix):
                raise LoadError(
                    f"{self.store.path} has the tensor {name}, for which config.json has no place; "
                    "check that both come from the same model"
                )
        if unused:
            logger.warning("Ignoring %d tensors of %s, such as %s", len(unused), self.store.path, unused[0])

    def _usual_quantization(self) -> Quantization:
        quantized = [found for found in self.linears.values() if found.group_size is not None]
        if self.source.tensor_types:
            return self._usual_type(quantized)
        if not quantized:
            return Quantization("float", 16, None)
        format_name = Counter(found.format for found in quantized).most_common(1)[0][0]
        # A layer no wider than one group looks per-channel, whatever the group size.
        sizes = [found.group_size for found in quantized if found.group_size != -1] or [-1]
        return Quantization(
            format_name,
            usual([found.bits for found in quantized], self._quantize_config.bits),
            usual([size or -1 for size in sizes], self._quantize_config.group_size),
            any(found.act_order for found in quantized),
        )

    def _usual_type(self, quantized: list[LazyLinear]) -> Quantization:
        """A GGUF goes by the mix that it states, or if it states none, by its commonest type."""
        types = [total.type for total in self.source.tensor_types]
        if not quantized:
            return Quantization("float", 16, None, file_type=next(filter(FLOAT_NAMES.__contains__, types)))
        name = next(name for name in (self.source.file_type, *types) if name and name not in FLOAT_NAMES)
        bits = int(next(filter(str.isdigit, name)))
        return Quantization("gguf", bits, usual([found.group_size or -1 for found in quantized]), False, name)


def _role(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def usual(values: list[int], stated: int | None = None) -> int:
    """The stated value if any layer has it, and otherwise the commonest."""
    return stated if stated is not None and stated in values else Counter(values).most_common(1)[0][0]
