"""A model's tensors, known to fit its config, whatever its architecture."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from halfbyte.kernels.ops import Projection
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats import awq, find_linear
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.sources.locate import SPLIT_FOLDER
from halfbyte.loaders.spec import ModelShape
from halfbyte.loaders.tensors import TensorStore
from halfbyte.loaders.tokenizer.vocabulary import has_vocabulary

logger = logging.getLogger(__name__)

# What was saved with the weights but is none: rotary frequencies, causal masks, an 8-bit cache's scales.
STRAY_TENSOR = re.compile(
    r".*\.(inv_freq|(cos|sin)_cached|masked_bias|attention\.bias|attn\.(bias|causal_mask|embed_positions)"
    r"|(self_)?attn\.(k|v|kv)_scale)"
)


@dataclass(frozen=True, slots=True)
class Quantization:
    """What most of a model's layers have."""

    format: str
    bits: int  # 16 for floats
    group_size: int | None  # -1 is per-channel; None for floats
    act_order: bool = False

    def __str__(self) -> str:
        if self.group_size is None:
            return "unquantized"
        groups = "per-channel" if self.group_size == -1 else f"group size {self.group_size}"
        return f"{self.bits}-bit, {groups}"


class Checkpoint(ABC):
    """Creating one checks every tensor's presence and shape, and reads no matrix."""

    spec: ModelShape
    head: LinearName
    token_table: str  # the module of the token embeddings
    tied: bool  # the head is the token embeddings
    steady_positions: int | None = None  # a longer context changes the results for short prompts too

    def __init__(
        self, folder: Path, model_config: Config, store: TensorStore, config: QuantizeConfig
    ) -> None:
        self.folder = folder
        self.model_config = model_config
        self.store = store
        self.config = config

    @property
    def name(self) -> str:
        """The folder's, with its parent's where it says only how an export is split."""
        is_split = SPLIT_FOLDER.fullmatch(self.folder.name)
        return f"{self.folder.parent.name}-{self.folder.name}" if is_split else self.folder.name

    @property
    def format(self) -> str:
        return self.store.format or self.quantization.format

    @property
    def tokenizer_folder(self) -> Path:
        """A FasterTransformer export has none, but one may have been put in it or just above it."""
        places = [self.store.path, self.store.path.parent] if self.store.format else []
        return next(filter(has_vocabulary, places), self.folder)

    @property
    def sources(self) -> list[Path]:
        """Where the model lies, for a writer to keep away from."""
        return [self.folder, *self.store.files]

    @abstractmethod
    def block_linears(self) -> list[LinearName]:
        """Every layer's linears: the ones that are quantized in a quantized model."""

    @abstractmethod
    def full_name(self, name: str) -> str:
        """A tensor's or module's name with the prefix that a file saved from the bare decoder omits."""

    @abstractmethod
    def plain_bytes(self) -> int:
        """The memory that whatever is large and is not a linear takes once loaded."""

    def bias_name(self, linear: LinearName) -> str:
        return f"{linear.name}.bias"

    @cached_property
    def biased_roles(self) -> set[str]:
        """The biases, with their layers' numbers left out, that are more than zeros in some layer."""
        names = (name for name in map(self.bias_name, self.linears) if name in self.store)
        return {_role(name) for name in names if self.store[name].read().any()}

    def has_real_bias(self, linear: LinearName) -> bool:
        return _role(self.bias_name(linear)) in self.biased_roles

    def projection(self, linear: LinearName) -> Projection:
        with self.store.naming_damage(linear.name):
            weight = self.linears[linear].read()
        bias = self.vector(name) if (name := self.bias_name(linear)) in self.store else None
        # Many writers store zeros for a layer that has no bias.
        return Projection(weight, bias if bias is not None and bias.any() else None)

    def vector(self, name: str) -> Tensor:
        vector = self.store[name].read().float()
        if not vector.isfinite().all():
            raise LoadError(f"{self.store.path}: {name} is damaged: its values are not all finite")
        return vector

    def other_tensors(self) -> Iterator[str]:
        """The tensors that `projection` does not cover, less the strays."""
        modules = {linear.name for linear in self.linears} | self._folded
        for name in self.store:
            if name.rpartition(".")[0] not in modules and not STRAY_TENSOR.fullmatch(name):
                yield name

    def parameters(self) -> int:
        """A tied head counts once."""
        names = set(self.other_tensors()) | {
            self.bias_name(one) for one in self.linears if self.has_real_bias(one)
        }
        if self.tied:
            names.discard(f"{self.token_table}.weight")
        in_linears = sum(linear.out_features * linear.in_features for linear in self.linears)
        return in_linears + sum(math.prod(self.store[name].shape) for name in names)

    def _find_linears(self, linears: Iterable[LinearName]) -> None:
        self.linears = {linear: find_linear(self.store, linear, self.config) for linear in linears}
        self._folded = awq.fold_activation_scales(self.store, self.linears)
        self.quantization = self._usual_quantization()
        self._check_groups()
        self._check_biases()

    def _check_groups(self) -> None:
        """In these formats the scales alone give a layer's groups, so the other layers must bear them out."""
        size = self.quantization.group_size or -1
        scales = {"marlin": "s"} | (
            {"compressed-tensors": "weight_scale"} if len(self.config.schemes) == 1 else {}
        )
        for linear, stored in self.linears.items():
            expected = -1 if size >= linear.in_features else size
            if stored.format in scales and stored.group_size != expected:
                raise self.store.mismatch(f"{linear.name}.{scales[stored.format]}", f"group size {size}")

    def _check_biases(self) -> None:
        """A bias is optional, but not in one layer alone."""
        for linear in self.linears:
            name = self.bias_name(linear)
            if name in self.store or _role(name) in self.biased_roles:
                self.store.expect(name, linear.out_features, dtypes=FLOAT_TYPES)

    def _report_unused(self, used: set[str], layers_prefix: str) -> None:
        """Spare tensors inside the layers mean another architecture. A spare reward head does not."""
        unused = [name for name in self.other_tensors() if name.rpartition(".")[0] not in used]
        for name in unused:
            if name.startswith(layers_prefix):
                raise LoadError(
                    f"{self.store.path} has the tensor {name}, for which config.json has no place; "
                    "check that both come from the same model"
                )
        if unused:
            logger.warning("Ignoring %d tensors of %s, such as %s", len(unused), self.store.path, unused[0])

    def _usual_quantization(self) -> Quantization:
        quantized = [stored for stored in self.linears.values() if stored.group_size is not None]
        if not quantized:
            return Quantization("float", 16, None)
        format_name = Counter(stored.format for stored in quantized).most_common(1)[0][0]
        # A layer no wider than one group looks per-channel, whatever the group size.
        sizes = [stored.group_size for stored in quantized if stored.group_size != -1] or [-1]
        return Quantization(
            format_name,
            usual([stored.bits for stored in quantized], self.config.bits),
            usual([size or -1 for size in sizes], self.config.group_size),
            any(stored.act_order for stored in quantized),
        )


def _role(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def usual(values: list[int], stated: int | None = None) -> int:
    """The stated value if any layer has it, and otherwise the commonest."""
    return stated if stated is not None and stated in values else Counter(values).most_common(1)[0][0]
