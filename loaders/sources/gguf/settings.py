"""A model's settings: the keys under its architecture's name, checked as they are read."""

import re
from dataclasses import dataclass
from typing import Any, Self

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import Header

MAX_BLOCKS = 4096
MAX_HEAD_DIM = 1 << 16
MAX_COUNT = 1 << 27  # of any size; the longest contexts are about 10 million

# What has no bearing on text, or repeats what the tensors show. Text gives every rotary section one position.
IRRELEVANT = re.compile(
    r"vocab_size|tensor_data_layout|expert_used_count"
    r"|rope\.(scaling\.finetuned|dimension_sections|mrope_section)"
    r"|(vision|audio|mm)\..*|(image|video|vision_start|vision_end)_token_id"
    r"|attention\.layer_norm(_rms)?_epsilon"  # of the kind of norm that the architecture does not have
)
# What llama.cpp applies to every architecture, each with the value at which it changes nothing.
NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
}
FEATURES = {
    "expert_count": "mixtures of experts",
    "attention.causal": "models that look both ways",
    "pooling_type": "embedding and reranking models",
}


class Settings:
    """It notes which keys were asked for, so that `unread` can name the others."""

    def __init__(self, header: Header) -> None:
        self.path, self._metadata = header.path, header.metadata
        self._prefix = f"{header.architecture}."
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._metadata

    def get(self, key: str, default: Any = None) -> Any:
        """A value, of which None is no default. A list by layer whose items are all alike counts as one."""
        self._read.add(key)
        if (self._metadata.array_length(self._prefix + key) or 0) > MAX_BLOCKS:
            raise LoadError(f"{self.path}: {self._name(key)} lists more than {MAX_BLOCKS:,} values")
        value = self._metadata.get(self._prefix + key, default)
        if value is None:
            raise LoadError(f"{self.path} has no {self._name(key)}; download or convert it again")
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self.get(key, default)
        if isinstance(value, list):
            raise self.wrong(key, "the same in every layer")
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = 0, most: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not above < value <= most:
            raise self.wrong(key, f"a number above {above:g}, and at most {most:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def wrong(self, key: str, expected: str) -> LoadError:
        return LoadError(f"{self.path}: {self._stated(key)}, but should be {expected}")

    def refuse_features(self) -> None:
        """Refuses a kind of model that does not run, before its other settings can give a lesser reason."""
        for key, feature in FEATURES.items():
            if key in self and not self._is_neutral(key):
                raise LoadError(f"{self.path}: {self._stated(key)}, and halfbyte does not run {feature}")

    def unread(self) -> list[str]:
        """The settings that nothing asked for. One that llama.cpp would apply is refused."""
        keys = (key.removeprefix(self._prefix) for key in self._metadata if key.startswith(self._prefix))
        left = [key for key in keys if key not in self._read and not IRRELEVANT.fullmatch(key)]
        for key in left:
            if key in NEUTRAL and not self._is_neutral(key):
                raise LoadError(f"{self.path}: {self._stated(key)}, a setting that halfbyte does not support")
        return [self._name(key) for key in left if key not in NEUTRAL]

    def _is_neutral(self, key: str) -> bool:
        return bool(self.get(key) == NEUTRAL[key])

    def _name(self, key: str) -> str:
        return shown(self._prefix + key)

    def _stated(self, key: str) -> str:
        value = shown(repr(self._metadata[self._prefix + key])) if key in self else "absent"
        return f"{self._name(key)} is {value}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """The sizes that every architecture has. Tensors' shapes are given by these names."""

    layers: int
    positions: int
    tokens: int  # the embedding's rows, which may be more or fewer than the vocabulary's entries
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def read(cls, settings: Settings, tokens: int) -> Self:
        hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        kv_heads = settings.count("attention.head_count_kv", heads)
        if heads % kv_heads:
            raise settings.wrong("attention.head_count_kv", f"a divisor of the {heads} heads")
        if hidden % heads and "attention.key_length" not in settings:
            raise settings.wrong("attention.head_count", f"a divisor of the width, {hidden}")
        head_dim = settings.count("attention.key_length", hidden // heads, most=MAX_HEAD_DIM)
        for key in ("attention.value_length", "attention.head_dim"):  # the second is Ollama's
            if settings.count(key, head_dim) != head_dim:
                raise settings.wrong(key, f"the keys' length, {head_dim}")
        return cls(
            layers=settings.count("block_count", most=MAX_BLOCKS),
            positions=settings.count("context_length"),
            tokens=tokens,
            hidden=hidden,
            intermediate=settings.count("feed_forward_length"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
        )

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv(self) -> int:
        return self.queries + 2 * self.keys

    @property
    def pairs(self) -> int:
        return self.head_dim // 2
