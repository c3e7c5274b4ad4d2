"""A loaded embedder or reranker."""

from dataclasses import dataclass

from halfbyte.loaders.sources.recipe import Recipe
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.model.embedding.frame import Frame
from halfbyte.modules.model.embedding.readout import Readout
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.runner import Runner


@dataclass(frozen=True, slots=True)
class Retriever:
    runner: Runner  # gives hidden states; it has no pages if it is an encoder
    tokenizer: Tokenizer
    info: ModelInfo
    recipe: Recipe
    frame: Frame
    readout: Readout
