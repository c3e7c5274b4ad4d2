"""The sizes that every architecture has, and those of a mixture of experts."""

from dataclasses import dataclass
from typing import Self

from halfbyte.loaders.sources.gguf.settings import MAX_BLOCKS, Settings

MAX_HEAD_DIM = 1 << 16
MAX_EXPERTS = 1 << 12  # in a layer
MAX_ALL_EXPERTS = 1 << 17  # Qwen3-Next has 24,576
KV_HEADS = "attention.head_count_kv"


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    layers: int  # less the draft layers
    draft_layers: int  # they come last, and guess further tokens (MTP)
    positions: int
    tokens: int  # the embedding's rows, which may be more or fewer than the vocabulary's entries
    hidden: int
    heads: int
    kv_heads: int  # the most that any layer has
    head_dim: int

    @classmethod
    def read(cls, settings: Settings, tokens: int, *, drafts: bool, kv_by_layer: bool) -> Self:
        hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        blocks = settings.count("block_count", most=MAX_BLOCKS)
        draft_layers = settings.count("nextn_predict_layers", 0, least=0, most=blocks - 1) if drafts else 0
        layers = blocks - draft_layers
        if kv_by_layer:
            kv_heads = set(settings.by_layer(KV_HEADS, layers, heads, spare=draft_layers)) - {0} or {heads}
        else:
            kv_heads = {settings.count(KV_HEADS, heads)}
        if any(heads % count for count in kv_heads):
            raise settings.wrong(KV_HEADS, f"a divisor of the {heads} heads")
        if hidden % heads and "attention.key_length" not in settings:
            raise settings.wrong("attention.head_count", f"a divisor of the width, {hidden}")
        head_dim = settings.count("attention.key_length", hidden // heads, most=MAX_HEAD_DIM)
        for key in ("attention.value_length", "attention.head_dim"):  # the second is Ollama's
            if settings.count(key, head_dim) != head_dim:
                raise settings.wrong(key, f"the keys' length, {head_dim}")
        return cls(
            layers=layers,
            draft_layers=draft_layers,
            positions=settings.count("context_length"),
            tokens=tokens,
            hidden=hidden,
            heads=heads,
            kv_heads=int(max(kv_heads)),
            head_dim=head_dim,
        )

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_dim


@dataclass(frozen=True, slots=True)
class ExpertSizes:
    count: int
    chosen: int
    width: int

    @classmethod
    def read(cls, settings: Settings, sizes: Sizes) -> Self:
        count = settings.count("expert_count", most=min(MAX_EXPERTS, MAX_ALL_EXPERTS // sizes.layers))
        chosen = settings.count("expert_used_count", most=count)
        dense_width = settings.get("feed_forward_length", 0)  # which is the experts' in the older families
        own_width = "expert_feed_forward_length" in settings or not dense_width
        return cls(count, chosen, settings.count("expert_" * own_width + "feed_forward_length"))
