"""What a file calls a meta model's modules and tensors."""

import re
from collections import defaultdict
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from halfbyte.loaders.checkpoints.transformers_path.meta_model import is_wrapped
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.tensors import TensorStore

# Where a model that also sees images keeps its text decoder.
TEXT_PREFIXES = ("language_model.model.", "model.language_model.", "model.text_model.")


class FileNames:
    """Goes by the rules with which transformers reads the architecture's files.

    Raises LoadError if a rule changes a tensor's values, other than by joining it to others.
    """

    def __init__(self, store: TensorStore, model: Any) -> None:
        self._present = {name[: match.start()] for name in store for match in re.finditer(r"\.|$", name)}
        self.base = f"{model.base_model_prefix}."
        prefixes = (self.base,) if is_wrapped(model.config) else (*TEXT_PREFIXES, self.base)
        self._prefix = next((one for one in prefixes if one[:-1] in self._present), "")
        rules = get_model_conversion_mapping(model, add_legacy=False)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._ties = dict(model.all_tied_weights_keys)  # a file has only the second of each pair
        wanted = set(model.state_dict())
        self._renamed: dict[str, str] = {}  # the file's names, by the model's
        self._pieces: dict[str, list[tuple[int, list[int], str]]] = defaultdict(list)
        # A quantized linear has no `weight`, and a rule may end in that.
        for stored in dict.fromkeys([*store, *(f"{name.rpartition('.')[0]}.weight" for name in store)]):
            name = self.base + stored.removeprefix(self._prefix) if self._has_prefix(stored) else stored
            plain = name
            for rule in renamings:
                name, _ = rule.rename_source_key(name)
            if name != plain and (name in wanted or plain not in wanted):
                self._renamed[name] = stored
            for rule in converters if stored in store else ():
                whole, pattern = rule.rename_source_key(name)
                if pattern is None or whole not in wanted:
                    continue
                if _joins_rows(rule):
                    numbers = [int(number) for number in re.findall(r"\d+", stored)]
                    self._pieces[whole].append((rule.source_patterns.index(pattern), numbers, stored))
                elif not all(map(_keeps_values, rule.operations)):
                    raise LoadError(
                        f"{store.path}: transformers rearranges {stored} while loading, which halfbyte does "
                        "not; choose another model"
                    )

    def __contains__(self, stored: str) -> bool:
        """Whether the file has a tensor or a module of this name."""
        return stored in self._present

    def of(self, name: str) -> str:
        """The file's spelling of a tensor's or a module's name, or the usual one if the file has none."""
        if (own := self._spelling(name)) in self._present:
            return own
        twin = self._ties.get(name) or self._ties.get(f"{name}.weight", "").removesuffix(".weight")
        return self._spelling(twin) if twin and self._spelling(twin) in self._present else own

    def pieces(self, name: str) -> tuple[str, ...]:
        """The file's tensors whose rows make up one of the model's. There is usually just one."""
        if self.of(name) in self._present or name not in self._pieces:
            return (self.of(name),)
        return tuple(stored for *_, stored in sorted(self._pieces[name]))

    def _spelling(self, name: str) -> str:
        if name in self._renamed:
            return self._renamed[name]
        if f"{name}.weight" in self._renamed:
            return self._renamed[f"{name}.weight"].removesuffix(".weight")
        if name.startswith(self.base):
            name = self._prefix + name.removeprefix(self.base)
        spellings = (name, name.replace(".mlp.", ".block_sparse_moe."), f"language_model.{name}")
        return next((one for one in spellings if one in self._present), name)

    def _has_prefix(self, stored: str) -> bool:
        return bool(self._prefix) and stored.startswith(self._prefix)


def _joins_rows(rule: Any) -> bool:
    return [(type(one), getattr(one, "dim", None)) for one in rule.operations] == [(Concatenate, 0)]


def _keeps_values(operation: Any) -> bool:
    """Experts that a file holds apart stay apart, and a wrong shape is refused anyway."""
    return isinstance(operation, MergeModulelist | Concatenate) or getattr(operation, "check_dims", False)
