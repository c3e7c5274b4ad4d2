"""What a model is for and about how much memory it will take, told from its files before it loads."""

import contextlib
from dataclasses import dataclass

from halfbyte.kernels.host import may_have_gpu
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.loaders.sources.hub.offers import estimated_memory
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.walk import read_object
from halfbyte.loaders.sources.locate import find_local
from halfbyte.loaders.sources.model_folders import export_folder
from halfbyte.loaders.sources.weight_files import by_preference, files_beside, files_inside, named_bits
from halfbyte.loaders.task import Task
from halfbyte.modules.model.options import LoadOptions

PROCESS_BYTES = 400 << 20  # Python, torch and a step's buffers


@dataclass(frozen=True, slots=True)
class Needs:
    task: Task
    memory_bytes: int


def needs_of(options: LoadOptions) -> Needs:
    """A model that is not on this machine, or cannot be read, counts as a chat model with no weights."""
    task: Task = "generate"
    total = PROCESS_BYTES * options.tensor_parallel
    stays_on_cpu = options.cpu_only or not may_have_gpu()
    narrow = options.kernels == "cpu" or (options.kernels == "auto" and stays_on_cpu)
    with contextlib.suppress(LoadError, OSError):  # the load will report it
        if model := find_local(options.model, options.model_dirs, WeightChoice(options.bits)):
            task = model.task
            total += _memory(model, options.bits, options.group_size, narrow)
        if options.draft_model and (draft := find_local(options.draft_model, options.model_dirs)):
            total += _memory(draft, None, None, narrow)
    return Needs(task, total)


def _memory(model: LocalModel, bits: int | None, group_size: int | None, narrow: bool) -> int:
    """Of the copy of the weights that would load. Floats are held in 16 bits, unless they are rounded."""
    stored_bits: int | None
    if model.gguf:
        paths, stored_bits = shard_paths(model.path), model.gguf.bits
    elif model.path.is_file():
        paths, stored_bits = [model.path], named_bits(model.path.stem)
    elif export := export_folder(model.path):
        paths, stored_bits = list(export.iterdir()), None
    else:
        inside = files_inside(model.path)
        copies = [*inside, *(files_beside(model.path) if bits or not inside else ())]
        if not copies:
            return 0
        files = by_preference(copies, bits, group_size)[0]
        paths, stored_bits = files.shards(), named_bits(files.stem) or _float_bits(model)
    size = sum(path.stat().st_size for path in paths)
    if stored_bits and stored_bits >= 16:
        is_widened = not narrow or (bits == 3 and not group_size)  # that is rounded to a table
        held = bits and (max(bits, 4) if is_widened else bits)
        size = size * (held + 1 if held else 16) // stored_bits  # a bit for scales and embeddings
    return estimated_memory(size, stored_bits, narrow, model.gguf.tag if model.gguf else "")


def _float_bits(model: LocalModel) -> int | None:
    config = read_object(model.path / "config.json")
    if "quantization_config" in config or (model.path / "quantize_config.json").exists():
        return None
    return 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16
