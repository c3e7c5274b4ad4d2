"""What text does not need of a model: towers for pictures and sound, and layers that draft tokens."""

import logging
import re
import shutil
from pathlib import Path

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.naming import TOWER_PREFIXES
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.sources.gguf.shards import read_shards
from halfbyte.loaders.sources.mmproj import mmprojs_beside
from halfbyte.loaders.sources.side_files import PROCESSOR_FILES

logger = logging.getLogger(__name__)

PACKED_SUFFIXES = (".qweight", ".weight_packed", ".B")
IN_GGUF = re.compile(r"(v|a|mm|mtp)\..*|blk\.\d+\.nextn\..*")
BORROWED = re.compile(r"(model\.)?(language_model\.)?layers\.\d+\.self_attn\.[kv]_.*")


def unused_prefixes(model: Checkpoint) -> tuple[str, ...]:
    """How the names of such tensors may begin."""
    if not isinstance(model, NativeCheckpoint):
        return TOWER_PREFIXES
    return *TOWER_PREFIXES, *(f"{model.base}{model.layout.layers}.{name}" for name in model.layout.spare)


def unused_tensors(model: Checkpoint) -> list[str]:
    prefixes = unused_prefixes(model)
    return [name for name in model.other_tensors() if name.startswith(prefixes)]


def report_left_out(model: Checkpoint) -> list[str]:
    """Warns of the tensors that a copy of the text decoder alone lacks, and gives their names."""
    if model.source.format == "gguf":
        names = (name for header in read_shards(model.source.path) for name in header.tensors)
        left_out = list(filter(IN_GGUF.fullmatch, names))
    else:  # less the keys and values that Gemma 4 stores for the layers that borrow theirs
        left_out = [name for name in unused_tensors(model) if not BORROWED.fullmatch(name)]
    if left_out:
        logger.warning(
            "Only the text decoder is written. %d tensors of towers or draft layers, such as %s, are not",
            len(left_out),
            left_out[0],
        )
    return left_out


def carry_over(model: Checkpoint, folder: Path) -> None:
    """Copies the towers' settings, and warns of what the new folder cannot have in working order."""
    source = model.source
    if source.format == "gguf":
        left_out = report_left_out(model)
        inside = [source.path] * any(name.startswith("v.") for name in left_out)
        for tower in (inside or mmprojs_beside(source.path))[:1]:
            logger.warning("The copy takes no pictures, unless it is served with --mmproj %s", tower)
        return
    for path in filter(Path.is_file, (source.folder / name for name in PROCESSOR_FILES)):
        shutil.copyfile(path, folder / path.name)
    if packed := [name for name in unused_tensors(model) if name.endswith(PACKED_SUFFIXES)]:
        logger.warning(
            "%d linears of towers or draft layers, such as %s, are copied in their old format, "
            "which other programs will not expect; text does not need them",
            len(packed),
            packed[0],
        )
