"""Makes a GGUF of a model or a shape, with llama.cpp's own tools."""

import sys
from pathlib import Path

import gguf
import numpy as np

from benchmarks.programs import output_of
from halfbyte.loaders.random_weights import SHAPES, shape_spec
from halfbyte.loaders.sources.gguf.header import read_header

SHAPE_VOCABULARY = "models/ggml-vocab-llama-spm.gguf"  # LLaMA's, in llama.cpp's source


def gguf_file(model: str | Path, quantization: str, llama_cpp: Path, binaries: Path, cache: Path) -> Path:
    """`model` is a folder or a shape, and `quantization` one that llama-quantize takes."""
    target = cache / f"{Path(model).name}-{quantization}.gguf"
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        source, partial = cache / "source.gguf", cache / "partial.gguf"
        if model in SHAPES:
            _write_shape(str(model), source, llama_cpp)
        else:
            converter = llama_cpp / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, model, "--outtype", "f16", "--outfile", source)
        output_of(binaries / "llama-quantize", "--allow-requantize", source, partial, quantization)
        source.unlink()
        partial.replace(target)
    return target


def _write_shape(shape: str, path: Path, llama_cpp: Path) -> None:
    """Normal random weights, in Q8_0 to spare the disk."""
    spec, random = shape_spec(shape), np.random.default_rng(0)
    attention, mlp = spec.layers[0].mixer, spec.layers[0].feed_forward.intermediate_size
    hidden, keys = spec.hidden_size, attention.num_key_value_heads * attention.head_dim
    vocabulary = read_header(llama_cpp / SHAPE_VOCABULARY).metadata
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(vocabulary["tokenizer.ggml.tokens"]))
    writer.add_token_scores([float(score) for score in vocabulary["tokenizer.ggml.scores"]])
    writer.add_token_types([int(kind) for kind in vocabulary["tokenizer.ggml.token_type"]])
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_position_embeddings)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(mlp)
    writer.add_block_count(len(spec.layers))
    writer.add_head_count(attention.num_attention_heads)
    writer.add_head_count_kv(attention.num_key_value_heads)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    stored = gguf.GGMLQuantizationType.Q8_0

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return gguf.quantize(random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5, stored)

    square, narrow, wide = matrix(hidden, hidden), matrix(keys, hidden), matrix(mlp, hidden)
    linears = {"attn_q": square, "attn_k": narrow, "attn_v": narrow, "attn_output": square}
    linears |= {"ffn_gate": wide, "ffn_up": wide, "ffn_down": matrix(hidden, mlp)}
    ones = np.ones(hidden, np.float32)
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", matrix(spec.vocab_size, hidden), raw_dtype=stored)
    writer.add_tensor("output_norm.weight", ones)
    for layer in range(len(spec.layers)):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, tensor in linears.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", tensor, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
