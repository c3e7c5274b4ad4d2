"""Makes a GGUF of a model or a shape, with llama.cpp's own tools."""

import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np

from benchmarks.gguf_shapes import GgufShape, gguf_shape
from benchmarks.programs import output_of
from halfbyte.loaders.random_weights import LOG_DECAY, SHAPES
from halfbyte.loaders.sources.gguf.header import read_header

SHAPE_VOCABULARY = "models/ggml-vocab-llama-spm.gguf"  # LLaMA's, in llama.cpp's source
SAMPLED_ROWS = 64
RUN_VALUES = 256  # the largest block
FLOAT_MATRICES = ("ffn_gate_inp.weight", "ssm_conv1d.weight", ".bias")
BRANCH_ENDS = ("attn_output", "ssm_out", "ffn_down")
F32, F16 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16

Metadata = Mapping[str, Any]
Layout = Mapping[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]  # each tensor's size and type


def gguf_file(
    model: str | Path,
    quantization: str,
    llama_cpp: Path,
    binaries: Path,
    cache: Path,
    layers: int | None = None,
) -> Path:
    """`model` is a folder, or a shape that `layers` may cut short. `quantization` is llama-quantize's."""
    target = cache / f"{Path(model).name}{f'-{layers}l' if layers else ''}-{quantization}.gguf"
    if target.exists():
        return target
    print(f"Making {target}", file=sys.stderr)
    with TemporaryDirectory(dir=cache) as folder:
        floats, quantized, whole = (Path(folder, f"{name}.gguf") for name in ("floats", "quantized", "whole"))
        shape = gguf_shape(str(model), layers) if model in SHAPES else None
        vocabulary = read_header(llama_cpp / SHAPE_VOCABULARY).metadata
        if shape:
            write_sample(shape, floats, vocabulary)
        else:
            converter = llama_cpp / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, model, "--outtype", "f16", "--outfile", floats)
        output_of(binaries / "llama-quantize", floats, quantized, quantization)
        if shape:
            write_whole(shape, quantized, whole, vocabulary)
        (whole if shape else quantized).replace(target)
    return target


def write_sample(shape: GgufShape, path: Path, vocabulary: Metadata) -> None:
    """A few rows of each matrix. llama-quantize picks the same types for them, in far less time."""
    random = np.random.default_rng(0)
    layout = {
        name: (size, F32)
        if len(size) == 1 or name.endswith(FLOAT_MATRICES)
        else ((*(2 for _ in size[:-2]), SAMPLED_ROWS, size[-1]), F16)
        for name, size in shape.sizes.items()
    }

    def values(name: str) -> np.ndarray:
        size, stored_type = layout[name]
        if name.endswith(("norm.weight", "ssm_a")):
            return np.full(size, -math.exp(LOG_DECAY) if name.endswith("ssm_a") else 1, np.float32)
        drawn = random.standard_normal(size, np.float32) * _spread(shape, name)
        return drawn.astype(np.float16 if stored_type == F16 else np.float32)

    _write(shape, layout, values, path, vocabulary)


def _spread(shape: GgufShape, name: str) -> float:
    """A token outweighs what the layers add to it, or rows would grow alike and choose the same experts."""
    if name.endswith(".bias"):
        return 0.01
    if name == "token_embd.weight" and "output.weight" in shape.sizes:
        return 1.0
    spread: float = shape.sizes[name][-1] ** -0.5
    return spread * len(shape.spec.blocks) ** -0.5 if any(end in name for end in BRANCH_ENDS) else spread


def write_whole(shape: GgufShape, sample: Path, path: Path, vocabulary: Metadata) -> None:
    """Each row is runs of the sample's blocks in an order of its own, so no tokens or experts are alike."""
    random = np.random.default_rng(1)
    sampled = {tensor.name: tensor for tensor in gguf.GGUFReader(sample).tensors}

    def values(name: str) -> np.ndarray:
        size, data = shape.sizes[name], np.array(sampled[name].data)
        if sampled[name].n_elements == math.prod(size):
            return data
        run = math.gcd(size[-1], RUN_VALUES)
        runs = data.reshape(sampled[name].n_elements // run, -1)
        return runs.take(random.integers(len(runs), size=math.prod(size) // run), axis=0)

    layout = {name: (size, sampled[name].tensor_type) for name, size in shape.sizes.items()}
    _write(shape, layout, values, path, vocabulary, read_header(sample).metadata.integer("general.file_type"))


def _write(
    shape: GgufShape,
    layout: Layout,
    values: Callable[[str], np.ndarray],
    path: Path,
    vocabulary: Metadata,
    file_type: int | None = None,
) -> None:
    """It holds one tensor at a time."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    if file_type is not None:
        writer.add_file_type(file_type)
    for key, value in shape.settings.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, value_type)
    _add_vocabulary(writer, shape.spec.vocab_size, vocabulary)
    for name, (size, stored_type) in layout.items():
        size_bytes = math.prod(gguf.quant_shape_to_byte_shape(size, stored_type))
        writer.add_tensor_info(name, size, np.dtype(np.float32), size_bytes, stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in layout:
        writer.write_tensor_data(values(name))
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, size: int, vocabulary: Metadata) -> None:
    """A SentencePiece vocabulary's tokens, and then unused ones."""
    tokens, scores, kinds = (
        vocabulary[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type")
    )
    spare = range(len(tokens), size)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens, *(f"[PAD{index}]" for index in spare)][:size])
    writer.add_token_scores([*scores, *(0.0 for _ in spare)][:size])
    writer.add_token_types([*kinds, *(int(gguf.TokenType.UNUSED) for _ in spare)][:size])
    writer.add_vocab_size(size)
