"""BERT, and RoBERTa and XLM-R, which start their positions later. They are encoders, and write no text."""

from dataclasses import dataclass

from halfbyte.loaders.blocks import Mlp
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import activation, even_share, layer_count


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderSpec:
    """Layers of attention both ways and a feed-forward, each normed after its residual sum."""

    family: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    mlp: Mlp
    max_position_embeddings: int  # those that a text can use
    position_offset: int  # the row that holds position 0
    type_vocab_size: int
    norm_eps: float
    kv_bytes_per_token: int = 0

    @property
    def cache(self) -> CacheShape:
        return CacheShape()


def describe_encoder(config: Config) -> EncoderSpec:
    family = config.text("model_type")
    if config.keyword("position_embedding_type", "absolute") != "absolute":
        raise config.wrong("position_embedding_type", "absolute, the only kind that halfbyte's encoders have")
    hidden_size = config.count("hidden_size")
    even_share(config, hidden_size, "num_attention_heads")
    offset = 0 if family == "bert" else config.count("pad_token_id", 1, minimum=0) + 1
    return EncoderSpec(
        family=family,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        num_hidden_layers=layer_count(config),
        num_attention_heads=config.count("num_attention_heads"),
        mlp=Mlp(config.count("intermediate_size"), activation(config, "hidden_act", "gelu")),
        max_position_embeddings=config.count("max_position_embeddings", 512, minimum=offset + 1) - offset,
        position_offset=offset,
        type_vocab_size=config.count("type_vocab_size", 2),
        norm_eps=config.number("layer_norm_eps", 1e-12),
    )
