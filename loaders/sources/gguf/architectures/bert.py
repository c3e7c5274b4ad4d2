"""BERT, as which RoBERTa and XLM-R are stored too, less the rows before their first position."""

import math

from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.architectures.gpt import EPSILON, require_plain_heads
from halfbyte.loaders.sources.gguf.modules import Module, layer_norm, linear, table
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors


def bert(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    require_plain_heads(settings, sizes)
    settings.require("attention.causal", False, "false, since BERT looks both ways")
    settings.require("classifier.activation", "tanh", "tanh")
    hidden, width = sizes.hidden, settings.count("feed_forward_length")
    types, head = _rows(stored, "token_types", hidden), _head(stored, hidden)
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if head else "BertModel"],
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "max_position_embeddings": sizes.positions,
        "type_vocab_size": types,
        "hidden_act": "gelu",
        "layer_norm_eps": settings.number(EPSILON, most=1),
    }
    outer = {
        "token_embd": table("embeddings.word_embeddings", sizes.tokens, hidden),
        "position_embd": table("embeddings.position_embeddings", sizes.positions, hidden),
        "token_types": table("embeddings.token_type_embeddings", types, hidden),
        "token_embd_norm": layer_norm("embeddings.LayerNorm", hidden),
    }
    layer = {
        "attn_q": linear("attention.self.query", hidden, hidden),
        "attn_k": linear("attention.self.key", hidden, hidden),
        "attn_v": linear("attention.self.value", hidden, hidden),
        "attn_output": linear("attention.output.dense", hidden, hidden),
        "attn_output_norm": layer_norm("attention.output.LayerNorm", hidden),
        "ffn_up": linear("intermediate.dense", width, hidden),
        "ffn_down": linear("output.dense", hidden, width),
        "layer_output_norm": layer_norm("output.LayerNorm", hidden),
    }
    return Description(config, outer | head, lambda _: layer, layers="encoder.layer")


def _head(stored: StoredTensors, hidden: int) -> dict[str, Module]:
    """A reranker's linears."""
    head = {"cls": linear("pooler.dense", hidden, hidden)} if "cls.weight" in stored else {}
    if "cls.output.weight" in stored:
        head["cls.output"] = linear("classifier", _rows(stored, "cls.output", hidden), hidden)
    return head


def _rows(stored: StoredTensors, module: str, width: int) -> int:
    """A matrix of one row may be stored as a vector."""
    return max(1, math.prod(stored.entry(f"{module}.weight").shape) // width)
