"""Makes a GGUF of a model or a shape, with llama.cpp's own tools."""

import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks.programs import output_of
from halfbyte.loaders.random_weights import SHAPES, shape_spec
from halfbyte.loaders.sources.gguf.header import read_header

SHAPE_VOCABULARY = "models/ggml-vocab-llama-spm.gguf"  # LLaMA's, in llama.cpp's source
SAMPLED_ROWS = 64

Tensors = Iterator[tuple[str, np.ndarray, gguf.GGMLQuantizationType | None]]


def gguf_file(model: str | Path, quantization: str, llama_cpp: Path, binaries: Path, cache: Path) -> Path:
    """`model` is a folder or a shape, and `quantization` one that llama-quantize takes."""
    target = cache / f"{Path(model).name}-{quantization}.gguf"
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        source, partial = cache / "source.gguf", cache / "partial.gguf"
        if model in SHAPES:
            _write_shape(str(model), _random_rows(str(model)), source, llama_cpp)
        else:
            converter = llama_cpp / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, model, "--outtype", "f16", "--outfile", source)
        output_of(binaries / "llama-quantize", source, partial, quantization)
        if model in SHAPES:
            sample = gguf.GGUFReader(partial.replace(source))
            _write_shape(str(model), _repeated_rows(str(model), sample), partial, llama_cpp)
        source.unlink()
        partial.replace(target)
    return target


def _tensor_shapes(shape: str) -> dict[str, tuple[int, ...]]:
    spec = shape_spec(shape)
    attention, mlp = spec.layers[0].mixer, spec.layers[0].feed_forward.intermediate_size
    hidden, keys = spec.hidden_size, attention.num_key_value_heads * attention.head_dim
    layer = {"attn_norm": (hidden,), "attn_q": (hidden, hidden), "attn_k": (keys, hidden)}
    layer |= {"attn_v": (keys, hidden), "attn_output": (hidden, hidden), "ffn_norm": (hidden,)}
    layer |= {"ffn_gate": (mlp, hidden), "ffn_up": (mlp, hidden), "ffn_down": (hidden, mlp)}
    table = spec.vocab_size, hidden
    modules = {"token_embd": table, "output_norm": (hidden,), "output": table}
    modules |= {
        f"blk.{index}.{name}": size for index in range(len(spec.layers)) for name, size in layer.items()
    }
    return {f"{name}.weight": size for name, size in modules.items()}


def _random_rows(shape: str) -> Tensors:
    """The first rows of each matrix. llama-quantize picks the same types for them, in far less time."""
    random = np.random.default_rng(0)
    for name, (*outputs, inputs) in _tensor_shapes(shape).items():
        rows = random.standard_normal((SAMPLED_ROWS, inputs), np.float32) * inputs**-0.5
        yield name, rows.astype(np.float16) if outputs else np.ones(inputs, np.float32), None


def _repeated_rows(shape: str, sample: gguf.GGUFReader) -> Tensors:
    sizes = _tensor_shapes(shape)
    for tensor in sample.tensors:
        whole = np.resize(tensor.data, (*sizes[tensor.name][:-1], tensor.data.shape[-1]))
        yield tensor.name, whole, tensor.tensor_type


def _write_shape(shape: str, tensors: Tensors, path: Path, llama_cpp: Path) -> None:
    spec, vocabulary = shape_spec(shape), read_header(llama_cpp / SHAPE_VOCABULARY).metadata
    attention = spec.layers[0].mixer
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(vocabulary["tokenizer.ggml.tokens"]))
    writer.add_token_scores([float(score) for score in vocabulary["tokenizer.ggml.scores"]])
    writer.add_token_types([int(kind) for kind in vocabulary["tokenizer.ggml.token_type"]])
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_position_embeddings)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.layers[0].feed_forward.intermediate_size)
    writer.add_block_count(len(spec.layers))
    writer.add_head_count(attention.num_attention_heads)
    writer.add_head_count_kv(attention.num_key_value_heads)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    for name, values, stored_type in tensors:
        writer.add_tensor(name, values, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
