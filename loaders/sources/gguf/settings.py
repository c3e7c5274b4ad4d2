"""A model's settings: the keys under its architecture's name, checked as they are read."""

import re
from typing import Any

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import Header

MAX_BLOCKS = 4096
MAX_COUNT = 1 << 27  # of any size; the longest contexts are about 10 million

# What has no bearing on text, or repeats what the tensors show. Text gives every rotary section one position.
IRRELEVANT = re.compile(
    r"vocab_size|tensor_data_layout|expert_used_count|expert_shared_feed_forward_length"
    r"|rope\.(scaling\.finetuned|dimension_sections|mrope_section|mrope_interleaved)|mrope_sections"
    r"|(vision|audio|mm)\..*|(image|video|vision_start|vision_end)_token_(id|index)"
    r"|spatial_merge_size|deepstack_mapping|n_deepstack_layers|classifier\.output_labels"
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
    "attention.causal": "decoders that look both ways",
    "pooling_type": "embedding and reranking models of this architecture",
}
LAST_POOLING_TYPE = 4  # after none, mean, first token and last token, a reranker's
OLLAMA_SPELLINGS = {
    "attention.temperature_scale": "rope.scaling_beta",
    "expert_weights_norm": "norm_top_k_prob",
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
}


class Settings:
    """It notes which keys were asked for, so that `unread` can name the others."""

    def __init__(self, header: Header) -> None:
        self.path, self._metadata = header.path, header.metadata
        self._prefix = f"{header.architecture}."
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + self._spelling(key) in self._metadata

    def get(self, key: str, default: Any = None) -> Any:
        """A value, of which None is no default. A list by layer whose items are all alike counts as one."""
        self._read.add(key := self._spelling(key))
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

    def nonzero(self, key: str, *, above: float = 0, most: float = 1e6) -> float | None:
        """A number, or None if it is absent or 0, which writers put for none."""
        return None if self.get(key, 0) == 0 else self.number(key, above=above, most=most)

    def by_layer(self, key: str, layers: int, default: Any = None, *, spare: int = 0) -> list[Any]:
        """A whole number or a flag for each layer. A list may go on for `spare` more."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * layers
        is_valid = all(isinstance(item, int) and 0 <= item <= MAX_COUNT for item in values)
        if len(values) not in (layers, layers + spare) or not is_valid:
            raise self.wrong(key, f"one whole number or flag, or one for each of {layers} layers")
        return values[:layers]

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def require(self, key: str, expected: Any, reason: str) -> None:
        """Refuses any other value that is stated."""
        if self.get(key, expected) != expected:
            raise self.wrong(key, reason)

    def wrong(self, key: str, expected: str) -> LoadError:
        return LoadError(f"{self.path}: {self._stated(key)}, but should be {expected}")

    def refuse_features(self, *, pools: bool, looks_both_ways: bool) -> None:
        """Refuses a kind of model that does not run, before its other settings can give a lesser reason."""
        if pools:
            self.count("pooling_type", 0, least=0, most=LAST_POOLING_TYPE)
        allowed = {"attention.causal": looks_both_ways, "pooling_type": pools}
        for key, feature in FEATURES.items():
            if key in self and not allowed[key] and not self._is_neutral(key):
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

    def _spelling(self, key: str) -> str:
        other = OLLAMA_SPELLINGS.get(key, key)
        is_other = self._prefix + key not in self._metadata and self._prefix + other in self._metadata
        return other if is_other else key

    def _name(self, key: str) -> str:
        return shown(self._prefix + self._spelling(key))

    def _stated(self, key: str) -> str:
        value = shown(repr(self._metadata[self._prefix + self._spelling(key)])) if key in self else "absent"
        return f"{self._name(key)} is {value}"
