"""The GGUFs of a folder or a repository, told apart by their names, and the choice among them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.shards import SUFFIX, model_stem, shard_names

TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?"
    r"(?:[IT]?Q[1-8](?:_[a-z0-9]{1,3})*|(?:MX|NV)FP4(?:_MOE)?|BF16|FP?(?:8|16|32))(?![a-z0-9])",
    re.IGNORECASE,
)
# Picture towers and draft heads. A whole model that has such a head spells it in capitals, mid-name.
COMPANION = re.compile(r"(?i:mmproj|^(mtp|dflash|dspark|eagle3)-)|[-._](mtp|dflash|dspark|eagle3)-")
PREFERRED_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's and Ollama's defaults, so that a name means the same file
ANONYMOUS_BASES = ("", "model", "ggml-model")
FLOAT_BITS = 16


@dataclass(frozen=True, slots=True)
class GgufFiles:
    """One quantization of a model: a file, or the shards of a split."""

    names: tuple[str, ...]  # with the folders before them, as in a repository
    missing: tuple[str, ...]  # the shards that are not there
    tag: str  # such as Q4_K_M; empty if neither its name nor its folder's says
    base: str  # its name without the tag

    @property
    def stem(self) -> str:
        return model_stem(self.names[0])

    @property
    def bits(self) -> int | None:
        """What its tag claims."""
        number = re.search(r"\d+", self.tag)
        return int(number[0]) if number else None

    def suits(self, bits: int | None) -> bool:
        """Whether it is what --gptq-bits asks for, where 0 is floats."""
        return bits is None or min(self.bits or FLOAT_BITS, FLOAT_BITS) == (bits or FLOAT_BITS)


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def split_tag(stem: str) -> tuple[str, str]:
    """The base and the tag: ("llama", "Q4_K_M") for "llama.q4_k_m"."""
    if not (matches := list(TAG.finditer(stem))):
        return stem, ""
    last = matches[-1]
    return (stem[: last.start()].rstrip("-._ ") + stem[last.end() :]).lstrip("-._ "), last[0].upper()


def is_model_name(name: str) -> bool:
    """Whether a file is named as a GGUF model, and not as a picture tower, a draft head or an imatrix."""
    path = PurePosixPath(name)
    if not has_suffix(name) or path.is_absolute() or any(part.startswith(".") for part in path.parts):
        return False
    stem = model_stem(path.name).lower()
    # A model that was quantized with an imatrix may say so too, beside its type.
    is_imatrix = "imatrix" in stem and (stem.endswith(".imatrix") or "Q" not in split_tag(stem)[1])
    return not (is_imatrix or COMPANION.search(path.name))


def group_ggufs(names: Iterable[str]) -> list[GgufFiles]:
    """The models among these files."""
    present = set(filter(is_model_name, names))
    found, seen = [], set[str]()
    for name in sorted(present):
        if name not in seen:
            shards, path = shard_names(name), PurePosixPath(name)
            seen.update(shards)
            base, tag = split_tag(model_stem(path.name))
            missing = tuple(shard for shard in shards if shard not in present)
            found.append(GgufFiles(tuple(shards), missing, tag or split_tag(path.parent.name)[1], base))
    return found


def are_one_model(candidates: Iterable[GgufFiles]) -> bool:
    return len({files.base.casefold() for files in candidates}.difference(ANONYMOUS_BASES)) <= 1


def labels(candidates: Sequence[GgufFiles]) -> list[str]:
    """What chooses each one: its tag, or its file's name where the tag would not do."""
    tags = [files.tag for files in candidates]
    return [files.tag if files.tag and tags.count(files.tag) == 1 else files.names[0] for files in candidates]


def matching(candidates: Sequence[GgufFiles], wanted: str) -> list[GgufFiles]:
    """Those that a file's name or a tag means, in any letter case. Q4_K_XL also finds UD-Q4_K_XL."""
    wanted = wanted.casefold()
    word = re.compile(rf"(^|[-./]){re.escape(wanted)}($|[-./])")
    tests = (
        lambda files: wanted in map(str.casefold, files.names),
        lambda files: wanted == files.tag.casefold(),
        lambda files: model_stem(wanted) == files.stem.casefold(),
        lambda files: model_stem(wanted) == PurePosixPath(files.stem).name.casefold(),
        lambda files: word.search(files.stem.casefold()),
        lambda files: wanted == "latest",  # how Ollama spells no tag
    )
    return next(filter(None, (list(filter(test, candidates)) for test in tests)), [])


def by_default(candidates: Iterable[GgufFiles], bits: int | None = None) -> list[GgufFiles]:
    """The best first: one with the `bits` of --gptq-bits, Q4_K_M, Q8_0, and then the nearest to 4 bits."""

    def rank(files: GgufFiles) -> tuple[object, ...]:
        own, tag = files.bits or FLOAT_BITS, files.tag.removeprefix("UD-")
        return (
            bool(files.missing),
            not files.suits(bits),
            PREFERRED_TAGS.index(tag) if tag in PREFERRED_TAGS else len(PREFERRED_TAGS),
            own if own >= 4 else 12 - own,  # 4 to 8 bits, then 3 to 1, then floats
            "_K" not in tag,
            not tag.endswith("_M"),
            files.tag,
            len(files.names),
            len(files.stem),
            files.stem,
        )

    return sorted(candidates, key=rank)


def choose(candidates: Sequence[GgufFiles], owner: str, wanted: str | None, bits: int | None) -> GgufFiles:
    """The one that `wanted` names, or else the default. `owner` is their folder or repository."""
    suited = by_default(matching(candidates, wanted) if wanted else candidates, bits)
    if not suited:
        raise LoadError(f"{owner} has no {wanted}; its quantizations are {', '.join(labels(candidates))}")
    rivals = [files for files in suited if files.tag == suited[0].tag and not files.missing]
    if not are_one_model(rivals):
        names = ", ".join(f"{owner}/{files.names[0]}" for files in rivals)
        raise LoadError(f"{owner} holds several models; give one of {names}")
    return suited[0]
