"""The files of a FasterTransformer export: which part of which tensor each one holds.

It imports no torch, so that the exporter's workers start quickly.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

SECTION = "gptneox"
DTYPES = {"fp16": "float16", "fp32": "float32"}
# The format records none of these. An export of a model that differs has them as extra keys.
ASSUMED: dict[str, float | str] = {
    "rotary_emb_base": 10000,
    "layer_norm_eps": 1e-5,
    "hidden_act": "gelu",
    "max_position_embeddings": 2048,
}

# whole: one file. shared: one file, divided by the ranks, since each adds it. The others have a file a rank.
Split = Literal["whole", "shared", "outputs", "inputs", "qkv"]


@dataclass(frozen=True, slots=True)
class Piece:
    name: str  # transformers'
    stem: str  # of its files
    shape: tuple[int, ...]  # transformers'
    split: Split = "whole"

    def file_names(self, ranks: int) -> list[str]:
        if self.split in ("whole", "shared"):
            return [f"model.{self.stem}.bin"]
        return [f"model.{self.stem}.{rank}.bin" for rank in range(ranks)]


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportShape:
    heads: int
    head_dim: int
    intermediate_size: int
    layers: int
    vocab_size: int
    ranks: int

    def pieces(self) -> Iterator[Piece]:
        hidden, inner = self.heads * self.head_dim, self.intermediate_size
        yield Piece("gpt_neox.embed_in.weight", "wte", (self.vocab_size, hidden))
        yield Piece("embed_out.weight", "lm_head.weight", (self.vocab_size, hidden))
        for end in ("weight", "bias"):
            yield Piece(f"gpt_neox.final_layer_norm.{end}", f"final_layernorm.{end}", (hidden,))
        modules: list[tuple[str, tuple[int, ...], Split]] = [
            ("input_layernorm", (hidden,), "whole"),
            ("post_attention_layernorm", (hidden,), "whole"),
            ("attention.query_key_value", (3 * hidden, hidden), "qkv"),
            ("attention.dense", (hidden, hidden), "inputs"),
            ("mlp.dense_h_to_4h", (inner, hidden), "outputs"),
            ("mlp.dense_4h_to_h", (hidden, inner), "inputs"),
        ]
        for index in range(self.layers):
            for module, shape, split in modules:
                stem = f"layers.{index}.{module}"
                yield Piece(f"gpt_neox.{stem}.weight", f"{stem}.weight", shape, split)
                bias_split = "shared" if split == "inputs" else split
                yield Piece(f"gpt_neox.{stem}.bias", f"{stem}.bias", shape[:1], bias_split)

    def parts(self, piece: Piece, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Views of the contiguous whole tensor: one for each of its files, in that file's order."""
        inputs = piece.shape[1] if len(piece.shape) > 1 else 1
        match piece.split:
            case "outputs":
                return list(values.reshape(self.ranks, -1, inputs).transpose(0, 2, 1))
            case "inputs":
                return list(values.reshape(len(values), self.ranks, -1).transpose(1, 2, 0))
            case "qkv":  # from rank, head, q/k/v, dimension, input to rank, input, q/k/v, head, dimension
                return list(values.reshape(self.ranks, -1, 3, self.head_dim, inputs).transpose(0, 4, 2, 1, 3))
        return [values]
