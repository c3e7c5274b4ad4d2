"""The type that llama-quantize, given an importance matrix, chooses for each tensor. It imports no torch."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from halfbyte.loaders.ggml_types import TYPES_BY_NAME

if TYPE_CHECKING:
    from halfbyte.modules.convert.gguf.plan import FilePlan

FILE_TYPES = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "Q4_0", "Q3_K_M", "Q2_K", "IQ4_XS", "IQ4_NL")
# For rows that 256 does not divide.
NARROW_TYPES = MappingProxyType(
    {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
)
TABLES = ("token_embd", "per_layer_token_embd")
VALUES = ("attn_v", "attn_qkv")
LAYERS_OF_70B = 80


@dataclass(frozen=True, slots=True)
class _Mix:
    """The rules for one model and one file type. A rule gives None for the file's usual type."""

    file_type: str
    layers: int
    experts: int
    queries_per_key: int  # in the first layer, and 0 if that has no KV heads
    is_70b: bool

    def values(self, index: int, count: int) -> str | None:
        """`index` is the tensor's place among the `count` that hold values."""
        if self.experts == 8:
            return "Q8_0"
        is_grouped = self.queries_per_key >= 4
        chosen = {
            "Q2_K": "Q4_K" if is_grouped else "Q3_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q4_K_M": "Q6_K" if _is_favoured(index, count) else "Q4_K",
            "Q5_K_M": "Q6_K" if _is_favoured(index, count) else None,
            **dict.fromkeys(("IQ4_XS", "IQ4_NL"), "Q5_K" if is_grouped else None),
        }.get(self.file_type)
        return "Q5_K" if self.is_70b and chosen in ("Q3_K", "Q4_K") else chosen

    def keys(self) -> str | None:
        return "Q8_0" if self.experts == 8 else None

    def attention_output(self) -> str | None:
        if self.experts == 8:
            return "Q5_K" if self.file_type in ("Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS", "IQ4_NL") else None
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K"}.get(self.file_type)

    def down(self, layer: int) -> str | None:
        return {
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if layer < self.layers // 16 else "Q4_K",
            "Q4_0": "Q4_1" if layer < self.layers // 8 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(layer, self.layers) else None),
        }.get(self.file_type)


def mix(plan: "FilePlan", file_type: str) -> dict[str, str]:
    """Each matrix's type, by name. One that is cut into several tensors gets the smallest of theirs."""
    if file_type not in FILE_TYPES:
        raise ValueError(f"{file_type} is not one of {', '.join(FILE_TYPES)}")
    rules, usual = _rules(plan, file_type), file_type.removesuffix("_M")
    inputs = {name: matrix.inputs for matrix in plan.matrices for name in matrix.tensors}
    values = sorted((name for name in inputs if _module(name) in VALUES), key=_layer)
    heads = ("output",) if "output.weight" in inputs else TABLES
    types = {}
    for name in inputs:
        module, chosen = _module(name), None
        if module in heads:
            chosen = "Q8_0" if usual == "Q8_0" else "Q6_K"
        elif module in VALUES:
            chosen = rules.values(values.index(name), len(values))
        elif module == "attn_k":
            chosen = rules.keys()
        elif module == "attn_output":
            chosen = rules.attention_output()
        elif module.startswith("ffn_down"):
            chosen = rules.down(_layer(name))
        types[name] = fitting_type(chosen or usual, inputs[name])
    return {matrix.name: min((types[name] for name in matrix.tensors), key=_bits) for matrix in plan.matrices}


def fitting_type(type_name: str, inputs: int) -> str:
    """The type, or what stands in for it in rows that its blocks do not divide."""
    choices = (type_name, NARROW_TYPES.get(type_name, type_name), "F16")
    return next(name for name in choices if inputs % TYPES_BY_NAME[name].block_values == 0)


def _rules(plan: "FilePlan", file_type: str) -> _Mix:
    def first(key: str) -> Any:
        value = plan.settings.keys.get(key, 0)
        return value[0] if isinstance(value, list) else value

    architecture, layers = plan.settings.architecture, first("block_count")
    heads, kv_heads = first("attention.head_count"), first("attention.head_count_kv")
    is_70b = layers == LAYERS_OF_70B and (
        architecture == "qwen2" or (architecture == "llama" and heads > kv_heads)
    )
    return _Mix(file_type, layers, first("expert_count"), heads // kv_heads if kv_heads else 0, is_70b)


def _is_favoured(index: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _layer(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else -1


def _module(name: str) -> str:
    return name.split(".")[-2]


def _bits(type_name: str) -> float:
    return 8 * TYPES_BY_NAME[type_name].block_bytes / TYPES_BY_NAME[type_name].block_values
