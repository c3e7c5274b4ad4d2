"""Tiny GGUF files, written by the `gguf` package.

path = tiny_llama("Q4_K").write(tmp_path / "tiny.gguf")
first_shard = tiny_llama({"attn_v": "Q6_K", "": "Q4_0"}).write(tmp_path / "tiny.gguf", shards=3)
path = from_folder(scripted_model, "Q8_0").write(tmp_path / "scripted.gguf")

A `Contents` is two dicts, which a test may edit before it writes them.
"""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from safetensors.numpy import load_file

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = ["▁the", "▁hello", "▁world", "▁user", "▁assistant"]


@dataclass
class Stored:
    """A tensor as the file holds it: floats, or uint8 [rows, row bytes]."""

    data: np.ndarray
    type: GGMLQuantizationType

    def decode(self):
        return gguf.dequantize(self.data, self.type).astype(np.float32)


@dataclass
class Contents:
    metadata: dict  # a value is plain, or a gguf.GGUFValue that states its type
    tensors: dict  # a value is a Stored, or an array of float16 or float32

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        metadata = {key: one.contents() for key, one in reader.fields.items() if not key.startswith("GGUF.")}
        return cls(
            metadata, {one.name: Stored(np.array(one.data), one.tensor_type) for one in reader.tensors}
        )

    def write(self, path, shards=1):
        """Returns the file's path, or the first shard's."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        per_shard = math.ceil(len(self.tensors) / shards) if shards > 1 else 0
        writer = gguf.GGUFWriter(path, "llama", split_max_tensors=per_shard)
        writer.kv_data[0].clear()
        for key, value in self.metadata.items():
            value = value if isinstance(value, gguf.GGUFValue) else _typed(value)
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        for name, tensor in self.tensors.items():
            if isinstance(tensor, Stored):
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
            else:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def _typed(value):
    is_count = type(value) is int and value >= 0
    return gguf.GGUFValue(
        value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
    )


def encode(values, type_name):
    """`values` in a type. One that the package cannot encode, as the K and IQ types, gets random blocks.

    The package has no Q1_0 or Q2_0.
    """
    ggml_type = GGMLQuantizationType[type_name]
    try:
        return Stored(gguf.quantize(values.astype(np.float32), ggml_type), ggml_type)
    except NotImplementedError:
        return _random_blocks(values, ggml_type)


def _random_blocks(values, ggml_type):
    """Rows drawn from the random blocks whose spread is nearest to that of `values`."""
    random = np.random.default_rng(np.frombuffer(values.tobytes()[:16], np.uint32))
    block_bytes = gguf.GGML_QUANT_SIZES[ggml_type][1]
    blocks = random.integers(0, 256, (512, block_bytes), np.uint8)
    if ggml_type == GGMLQuantizationType.NVFP4:
        blocks[:, :4] &= 0x0F  # its four scales
    with np.errstate(all="ignore"):
        spreads = np.sqrt(np.square(gguf.dequantize(blocks, ggml_type)).mean(1))
        nearest = np.argsort(np.abs(np.log(spreads / values.std())))[:24]
    count = values.size // gguf.GGML_QUANT_SIZES[ggml_type][0]
    return Stored(blocks[random.choice(nearest, count)].reshape(len(values), -1), ggml_type)


def _encode_matrices(tensors, types):
    """`types` is a type's name, or names by a part of a tensor's name, of which the first match counts."""
    types = {"": types} if isinstance(types, str) else {**types, "": types.get("", "F16")}
    return {
        name: encode(values, next(types[part] for part in types if part in name))
        if values.ndim >= 2 and "ffn_gate_inp" not in name
        else values.astype(np.float32)
        for name, values in tensors.items()
    }


def _file_type(types):
    usual = types if isinstance(types, str) else types.get("", "F16")
    names = (f"MOSTLY_{usual}_M", f"MOSTLY_{usual}", f"ALL_{usual}", "GUESSED")
    return int(next(gguf.LlamaFileType[name] for name in names if name in gguf.LlamaFileType.__members__))


def _sentencepiece(tokens, words, control):
    """Tokenizer keys: `tokens`, then every byte, and the pieces from which `words` are merged."""
    pieces = [piece for word in words for end in range(len(word)) for piece in (word[end], word[: end + 1])]
    tokens = list(dict.fromkeys([*tokens, *BYTES, *pieces]))
    kinds = dict.fromkeys(BYTES, TokenType.BYTE) | dict.fromkeys(control, TokenType.CONTROL)
    kinds["<unk>"] = TokenType.UNKNOWN
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [float(len(token) - 100) for token in tokens],
        "tokenizer.ggml.token_type": [int(kinds.get(token, TokenType.NORMAL)) for token in tokens],
        "tokenizer.ggml.unknown_token_id": tokens.index("<unk>"),
    }


def tiny_llama(types="F16", *, layers=1, width=256, tied=False, chat_template=CHATML, seed=0):
    """A random LLaMA with a SentencePiece vocabulary. The K and IQ types need a width of 256."""
    control = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    metadata = {
        "general.architecture": "llama",
        "general.file_type": _file_type(types),
        "llama.block_count": layers,
        "llama.context_length": 512,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.dimension_count": width // 4,
        "llama.rope.freq_base": 10000.0,
        **_sentencepiece(control, WORDS, control),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        **({"tokenizer.chat_template": chat_template} if chat_template else {}),
    }
    tokens = len(metadata["tokenizer.ggml.tokens"])
    rows = {"token_embd": tokens, "output_norm": None} | ({} if tied else {"output": tokens})
    layer = {"attn_norm": None, "attn_q": width, "attn_k": width // 2, "attn_v": width // 2}
    layer |= {"attn_output": width, "ffn_norm": None, "ffn_gate": width, "ffn_up": width, "ffn_down": width}
    rows |= {f"blk.{index}.{name}": count for index in range(layers) for name, count in layer.items()}
    random = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": random.normal(0, 0.06, (count, width)) if count else random.normal(1, 0.1, width)
        for name, count in rows.items()
    }
    return Contents(metadata, _encode_matrices(tensors, types))


def from_folder(folder, types="F16"):
    """A tiny folder's model, as llama.cpp's converter would write it, but for any rotary scaling.

    It takes the llama, mistral, qwen2, qwen3, gpt_neox and gpt2 folders of `tiny_models.build_model` with
    their "bpe" tokenizer, and `scripted_model`'s. Only types that the package encodes keep the weights.
    Of smollm3, ministral3, glm4, glm4_moe and lfm2_moe it leaves the settings of their own to the caller.
    """
    config = json.loads((folder / "config.json").read_text())
    model_type = config["model_type"]
    architecture = {"mistral": "llama", "ministral3": "mistral3"}.get(model_type, model_type.replace("_", ""))
    settings = _settings(config)
    metadata = {"general.architecture": architecture, "general.file_type": _file_type(types)}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items() if value is not None}
    metadata |= _tokenizer(folder, config)

    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, settings["block_count"])
    tensors = {}
    for name, values in _stacked(load_file(folder / "model.safetensors")).items():
        name = name.replace("e_score_correction_bias", "e_score_correction.bias")
        name = name.replace(".expert_bias", ".expert_bias.bias")
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        tensors[name] = _rearranged(architecture, name, values, settings)
    if extra := len(metadata["tokenizer.ggml.tokens"]) - config["vocab_size"]:
        # The tokens that were added read as <unk>, and are never written.
        table, head = tensors["token_embd.weight"], tensors["output.weight"]
        unknown = table[metadata["tokenizer.ggml.unknown_token_id"]]
        tensors["token_embd.weight"] = np.vstack([table, np.tile(unknown, (extra, 1))])
        tensors["output.weight"] = np.pad(head, ((0, extra), (0, 0)))
    return Contents(metadata, _encode_matrices(tensors, types))


def _stacked(tensors):
    """With each layer's experts in one tensor for each role, under the names that the package knows."""
    stacks = defaultdict(dict)
    for name in list(tensors):
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stack = (match[1].removeprefix("model.") if "feed_forward" in name else match[1]) + match[3]
            stacks[stack][int(match[2])] = tensors.pop(name)
    return tensors | {name: np.stack([one[key] for key in sorted(one)]) for name, one in stacks.items()}


def _settings(config):
    def first(*keys, default=None):
        return next((config[key] for key in keys if config.get(key) is not None), default)

    width, heads = first("hidden_size", "n_embd"), first("num_attention_heads", "n_head")
    rope, eps = config.get("rope_parameters", {}), first("layer_norm_eps", "layer_norm_epsilon")
    fraction = rope.get("partial_rotary_factor")
    return {
        "block_count": first("num_hidden_layers", "n_layer"),
        "context_length": first("max_position_embeddings", "n_positions"),
        "embedding_length": width,
        "feed_forward_length": first("intermediate_size", "n_inner"),
        "use_parallel_residual": first("use_parallel_residual"),
        "attention.head_count": heads,
        "attention.head_count_kv": first("num_key_value_heads"),
        "attention.key_length": first("head_dim"),
        "attention.value_length": first("head_dim"),
        "attention.layer_norm_epsilon": eps,
        "attention.layer_norm_rms_epsilon": None if eps else first("rms_norm_eps", "norm_eps", default=1e-6),
        "rope.freq_base": float(rope["rope_theta"]) if rope else None,
        "rope.dimension_count": int(fraction * width / heads) if fraction else None,
    }


def _rearranged(architecture, name, values, settings):
    heads = settings["attention.head_count"]
    if architecture in ("llama", "mistral3", "smollm3") and (".attn_q." in name or ".attn_k." in name):
        heads = heads if ".attn_q." in name else settings["attention.head_count_kv"] or heads
        halves = values.reshape(heads, 2, -1, *values.shape[1:])
        return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
    if ".shortconv.conv." in name:
        return values[:, 0]
    if architecture == "gptneox" and ".attn_qkv." in name:
        by_head = values.reshape(heads, 3, -1)
        return np.stack([by_head[:, part] for part in range(3)]).reshape(values.shape)
    return np.ascontiguousarray(values.T) if architecture == "gpt2" and name.startswith("blk.") else values


def _tokenizer(folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    model, control = tokenizer["model"], [token["content"] for token in tokenizer["added_tokens"]]
    by_id = {index: token for token, index in model["vocab"].items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(config["vocab_size"])]
    if model["type"] == "WordLevel":
        keys = _sentencepiece(tokens, [word for word in model["vocab"] if word not in control], control)
    else:
        kinds = dict.fromkeys(model["vocab"], TokenType.NORMAL) | dict.fromkeys(control, TokenType.CONTROL)
        keys = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": [int(kinds.get(token, TokenType.UNUSED)) for token in tokens],
            "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        }
    keys["tokenizer.ggml.add_bos_token"] = settings.get("add_bos_token", False)
    for role in ("bos", "eos"):
        if config.get(f"{role}_token_id") is not None:
            keys[f"tokenizer.ggml.{role}_token_id"] = config[f"{role}_token_id"]
    if "chat_template" in settings:
        keys["tokenizer.chat_template"] = settings["chat_template"]
    return keys
