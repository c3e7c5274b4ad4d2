"""Makes llama.cpp's Q4_0 file of a model or a shape, with llama.cpp's own tools."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.programs import output_of
from halfbyte.loaders.random_weights import SHAPES, shape_spec


def q4_0_file(model: str | Path, llama_cpp: Path, binaries: Path, cache: Path) -> Path:
    target = cache / f"{Path(model).name}-Q4_0.gguf"
    if not target.exists():
        source, partial = cache / "source.gguf", cache / "partial.gguf"
        if model in SHAPES:
            _write_shape(str(model), source, llama_cpp)
        else:
            output_of(
                sys.executable,
                llama_cpp / "convert_hf_to_gguf.py",
                model,
                "--outtype",
                "f16",
                "--outfile",
                source,
            )
        output_of(binaries / "llama-quantize", "--allow-requantize", source, partial, "Q4_0")
        source.unlink()
        partial.replace(target)
    return target


def _write_shape(shape: str, path: Path, llama_cpp: Path) -> None:
    """Layers are random Q4_0 blocks already. llama-quantize chooses the embeddings' and the head's types."""
    sys.path.insert(0, str(llama_cpp / "gguf-py"))
    import gguf

    spec, random = shape_spec(shape), np.random.default_rng(0)
    attention, mlp = spec.layers[0].mixer, spec.layers[0].feed_forward.intermediate_size
    hidden, keys = spec.hidden_size, attention.num_key_value_heads * attention.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_position_embeddings)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(mlp)
    writer.add_block_count(len(spec.layers))
    writer.add_head_count(attention.num_attention_heads)
    writer.add_head_count_kv(attention.num_key_value_heads)
    writer.add_layer_norm_rms_eps(spec.norm_eps)

    def blocks(outputs: int, inputs: int) -> np.ndarray:
        data = random.integers(0, 256, (outputs, inputs // 32, 18), dtype=np.uint8)
        data[..., :2] = np.array([inputs**-0.5 / 8], np.float16).view(np.uint8)
        return data.reshape(outputs, -1)

    square, narrow = blocks(hidden, hidden), blocks(keys, hidden)
    linears = {"attn_q": square, "attn_k": narrow, "attn_v": narrow, "attn_output": square}
    linears |= {
        "ffn_gate": blocks(mlp, hidden),
        "ffn_up": blocks(mlp, hidden),
        "ffn_down": blocks(hidden, mlp),
    }
    table = (random.standard_normal((spec.vocab_size, hidden), np.float32) / hidden**0.5).astype(np.float16)
    ones = np.ones(hidden, np.float32)
    for name, tensor in {"token_embd": table, "output": table, "output_norm": ones}.items():
        writer.add_tensor(f"{name}.weight", tensor)
    for layer in range(len(spec.layers)):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, tensor in linears.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", tensor, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
