"""The sets of weight files in a folder, known by their names and indexes, and their order of preference."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from halfbyte.loaders.config import read_file
from halfbyte.loaders.errors import LoadError

EXTENSIONS = (".safetensors", ".pt", ".pth", ".bin")  # in order of preference
WEIGHT_FILE = re.compile(
    r"(?P<stem>[^.].*?)(?:-\d+-of-(?P<shards>\d+))?"
    r"(?P<extension>\.safetensors|\.pt|\.pth|\.bin)(?P<index>\.index\.json)?",
    re.IGNORECASE,
)
NOT_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|adapter_model|openvino|ggml")
STANDARD_STEMS = ("model", "pytorch_model")


@dataclass(frozen=True, slots=True)
class WeightFiles:
    """One copy of a model's weights: a file, or shards with or without their index."""

    folder: Path
    stem: str
    extension: str
    names: tuple[str, ...]  # an index comes first, and is followed by all that it lists

    @property
    def path(self) -> Path:
        """The file that stands for the set."""
        return self.folder / self.names[0]

    @property
    def variant(self) -> str:
        """A name that is equal for the same weights in another container."""
        return "model" if self.stem in STANDARD_STEMS else self.stem

    def shards(self) -> list[Path]:
        """The files that hold tensors."""
        match = WEIGHT_FILE.fullmatch(self.names[0])
        if match and match["index"]:
            if any(Path(name).name != name for name in self.names):
                raise LoadError(f"{self.path} should list shards in its own folder; download it again")
            return [self.folder / name for name in self.names[1:]]
        if match and match["shards"] and len(self.names) < int(match["shards"]):
            raise LoadError(
                f"{self.folder} has {len(self.names)} of the {int(match['shards'])} shards of "
                f"{self.stem}{self.extension}; download the rest"
            )
        return [self.folder / name for name in self.names]


def group_files(folder: Path, names: Iterable[str], read: Callable[[str], bytes]) -> list[WeightFiles]:
    """The sets of weight files among these names. `read` gives an index's contents.

    An index with none of its shards is no set: many quantized models come with the float model's.
    """
    present = set(names)
    matches = [
        match
        for name in sorted(present)
        if (match := WEIGHT_FILE.fullmatch(name)) and not NOT_WEIGHTS.match(name)
    ]
    sets: dict[tuple[str, str, str | None], list[str]] = {}
    for match in matches:
        if match["index"] and not present.isdisjoint(listed := _listed_shards(read, match[0])):
            sets[match["stem"], match["extension"].lower(), "index"] = [match[0], *listed]
    indexed = {name for files in sets.values() for name in files}
    for match in matches:
        if not match["index"] and match[0] not in indexed:
            sets.setdefault((match["stem"], match["extension"].lower(), match["shards"]), []).append(match[0])
    return [WeightFiles(folder, *key[:2], tuple(files)) for key, files in sets.items()]


def _listed_shards(read: Callable[[str], bytes], index: str) -> list[str]:
    """The shards that an index lists; none if it is damaged, since shards can do without one."""
    try:
        return sorted(set(map(str, json.loads(read(index))["weight_map"].values())))
    except (LoadError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return []


def files_inside(folder: Path) -> list[WeightFiles]:
    try:
        names = [path.name for path in folder.iterdir() if not path.is_dir()]
    except OSError as error:
        raise LoadError(f"cannot list {folder}: {error.strerror}") from error
    return group_files(folder, names, lambda name: read_file(folder / name))


def files_beside(folder: Path) -> list[WeightFiles]:
    """Files next to the folder that are named after it, or after its name up to a hyphen.

    `llama-7b-4bit.pt` serves `llama-7b-hf`. The longest such name wins. A shortened name that is another
    folder's own is left to that folder, unless this one has no weights at all.
    """
    try:
        neighbours = files_inside(folder.parent)
    except LoadError:
        return []
    name = folder.name
    while name:
        pattern = re.compile(re.escape(name) + r"(-gptq)?-\d+bit\b.*", re.IGNORECASE)
        found = [files for files in neighbours if pattern.fullmatch(files.stem) or files.stem == folder.name]
        if found:
            taken = name != folder.name and folder.with_name(name).is_dir() and files_inside(folder)
            return [] if taken else found
        name = name.rpartition("-")[0]
    return []


def named_bits(stem: str) -> int | None:
    match = re.search(r"(?<!\d)(\d+)[-_]?bit", stem, re.IGNORECASE)
    return int(match[1]) if match else None


def by_preference(
    candidates: Iterable[WeightFiles], bits: int | None, group_size: int | None, base_name: str = ""
) -> list[WeightFiles]:
    """The likeliest to suit the flags first. With no flags that is a quantized file, at 4 bits if any is."""

    def rank(files: WeightFiles) -> tuple[object, ...]:
        file_bits = named_bits(files.stem)
        group = re.search(r"(--1|\d+)g(?![a-z])", files.stem, re.IGNORECASE)
        file_group_size = -1 if not group or group[1] == "--1" else int(group[1])
        return (
            file_bits is not None and bits is not None and file_bits != bits,
            group_size is not None and file_group_size != group_size,
            files.stem != base_name,
            bits != 0 and file_bits != (bits or 4),
            bits != 0 and file_bits is None,
            files.stem not in STANDARD_STEMS,
            EXTENSIONS.index(files.extension),
            files.stem,
        )

    return sorted(candidates, key=rank)
