"""Reads the small linears that follow the pooling: a reranker's head, or an embedder's Dense modules."""

import logging
import math
from pathlib import Path

import torch
from torch import Tensor

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.encoder import EncoderCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.floats import require_finite
from halfbyte.loaders.formats.format import FLOAT_TYPES
from halfbyte.loaders.sources.side_files import MODULE_WEIGHTS
from halfbyte.loaders.tensors import TensorStore
from halfbyte.modules.model.embedding.encoder import dense
from halfbyte.modules.model.embedding.readout import ACTIVATIONS, Dense

logger = logging.getLogger(__name__)


def dense_module(folder: Path, inputs: int) -> Dense:
    """A Dense module of sentence-transformers."""
    config = Config.read(folder / "config.json")
    activation = config.text("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise config.wrong("activation_function", f"torch's {', '.join(ACTIVATIONS)}")
    if config.flag("use_residual", False):
        raise config.wrong("use_residual", "false, since halfbyte's Dense modules have none")
    for key in ("module_input_name", "module_output_name"):
        if config.text(key, "sentence_embedding") != "sentence_embedding":
            raise config.wrong(key, "sentence_embedding")
    path = next(filter(Path.exists, (folder / name for name in MODULE_WEIGHTS)), folder / MODULE_WEIGHTS[0])
    store, outputs = TensorStore(path, [path]), config.count("out_features")

    def read(name: str, *shape: int) -> Tensor:
        with store.naming_damage(name):
            return require_finite(store.expect(name, *shape, dtypes=FLOAT_TYPES).read().float())

    bias = read("linear.bias", outputs) if config.flag("bias", True) else torch.zeros(outputs)
    return Dense(read("linear.weight", outputs, inputs).numpy(), bias.numpy(), activation)


def encoder_head(checkpoint: EncoderCheckpoint) -> tuple[Dense, ...]:
    """From the first token's state to the log-odds. BERT and RoBERTa name these two linears differently."""
    store, width = checkpoint.store, checkpoint.spec.hidden_size
    if "classifier.out_proj.weight" in store:
        first, last = "classifier.dense", "classifier.out_proj"
    else:
        first, last = f"{checkpoint.base}pooler.dense", "classifier"
    score = _log_odds(checkpoint, *_linear(checkpoint, last, width))
    if checkpoint.source.format == "gguf" and f"{first}.weight" not in store:
        logger.warning(
            "%s lacks the pooler of its head, which llama.cpp's converter leaves out of BERT rerankers. "
            "Its scores are not the model's own, and only roughly in their order; serve the original folder",
            store.path,
        )
        return (score,)
    weight, bias = _linear(checkpoint, first, width)
    if len(weight) != width:
        raise store.mismatch(f"{first}.weight", str([width, width]))
    return Dense(weight.numpy(), bias.numpy(), "Tanh"), score


def decoder_head(checkpoint: Checkpoint, answer_ids: tuple[int, ...]) -> Dense:
    """From the last token's state to the log-odds: by a classifier, or by the logits of yes and of no."""
    if "score.weight" in checkpoint.store:
        return _log_odds(checkpoint, *_linear(checkpoint, "score", checkpoint.head.in_features))
    if not answer_ids or max(answer_ids) >= checkpoint.spec.vocab_size:
        raise LoadError(f"{checkpoint.name} has neither a classifier nor tokens for yes and no to score with")
    rows = checkpoint.projection(checkpoint.head).select_outputs(torch.tensor(answer_ids[::-1]))
    bias = torch.zeros(len(answer_ids)) if rows.bias is None else rows.bias
    return _log_odds(checkpoint, dense(rows.weight), bias)


def _linear(checkpoint: Checkpoint, module: str, inputs: int) -> tuple[Tensor, Tensor]:
    store, weight, bias = checkpoint.store, f"{module}.weight", f"{module}.bias"
    outputs = max(1, math.prod(store[weight].shape) // inputs)
    store.expect(weight, outputs, inputs, dtypes=[store[weight].dtype])
    with store.naming_damage(weight):
        values = require_finite(dense(checkpoint.tensor(weight)))
    if bias not in store:
        return values, torch.zeros(outputs)
    store.expect(bias, outputs, dtypes=FLOAT_TYPES)
    return values, checkpoint.vector(bias)


def _log_odds(checkpoint: Checkpoint, weight: Tensor, bias: Tensor) -> Dense:
    """Of two labels, the second means relevant."""
    if len(weight) > 2:
        raise LoadError(
            f"{checkpoint.name} is a classifier of {len(weight)} labels; a reranker has one or two"
        )
    if len(weight) == 2:
        weight, bias = weight.diff(dim=0), bias.diff()
    return Dense(weight.numpy(), bias.numpy(), "Identity")
