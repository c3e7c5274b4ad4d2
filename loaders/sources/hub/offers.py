"""What can be downloaded from a repository, and about how much memory each choice would take."""

from dataclasses import dataclass
from urllib.parse import quote

from halfbyte.kernels.host import may_have_gpu
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.quantizations import by_default, labels
from halfbyte.loaders.sources.weight_files import by_preference

# Memory for each byte of a file.
USUAL_GROWTH = 1.1
WIDENED_GROWTH = {1: 2.6, 2: 1.9, 3: 1.35}  # by the bits of its tag, where fewer than 4 are held as 4
# By tag, on a GPU and in the CPU kernels, for types that fill a whole file.
GROWTH_BY_TAG = {"Q1_0": (3.7, 1.9), "TQ1_0": (2.6, 1.25), "TQ2_0": (2.0, USUAL_GROWTH)}
GRID_TAGS = ("IQ", "UD-")  # of files that may have grids, which are 4-bit codes on every device
CONTEXT_BYTES = 1 << 30  # the KV cache of an 8B model's default context; a small model's is far less


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """The fields are the keys of `download --list --json`."""

    label: str  # a quantization's tag or file, or the container of the repository's other weights
    model: str  # what downloads it
    format: str  # gguf, safetensors, pt, pth or bin
    size_bytes: int
    memory_bytes: int  # an estimate from its size and its name
    is_default: bool


def list_offers(hub: HubModel, bits: int | None = None, group_size: int | None = None) -> list[Offer]:
    """Each whole quantization, the smallest first, and the repository's other weights if it has any."""
    # The Hub client takes a while to import, and the server needs only `Offer`.
    from halfbyte.loaders.sources.hub.repository import hub_errors, open_repository

    with hub_errors(hub):
        repository = open_repository(hub)
        weights = by_preference(repository.weights(), bits, group_size)[:1]
    hub, ggufs = repository.hub, [files for files in repository.ggufs() if not files.missing]
    default = by_default(ggufs, bits)[0] if ggufs and not weights else None
    page = hub.repo_id if hub.is_on_main else f"hf.co/{hub.repo_id}/blob/{quote(hub.branch or '', safe='')}"
    narrow = not may_have_gpu()
    offers = [
        Offer(
            label=label,
            model=f"{page}/{files.names[0] if hub.is_on_main else quote(files.names[0])}",
            format="gguf",
            size_bytes=(size := repository.size(files.names))
            + (tower := repository.size(repository.mmproj_of(files))),
            memory_bytes=estimated_memory(size, files.bits, narrow, files.tag) + tower,
            is_default=files is default,
        )
        for label, files in zip(labels(ggufs), ggufs, strict=True)
    ]
    offers += [
        Offer(
            label=files.extension[1:],
            model=hub.repo_id if hub.is_on_main else f"{hub.repo_id}:{hub.branch}",
            format=files.extension[1:],
            size_bytes=(size := repository.size(files.names)),
            memory_bytes=estimated_memory(size, None, narrow),
            is_default=True,
        )
        for files in weights
    ]
    if not offers:
        raise LoadError(f"{hub.repo_id} has no weights that halfbyte can open; choose another repository")
    return sorted(offers, key=lambda offer: offer.size_bytes)


def estimated_memory(size: int, bits: int | None, narrow: bool, tag: str = "") -> int:
    """For weights and a context. `narrow` is whether the CPU kernels hold them, and `tag` is a GGUF's."""
    if tag in GROWTH_BY_TAG:
        growth = GROWTH_BY_TAG[tag][narrow]
    elif narrow and not tag.startswith(GRID_TAGS):
        growth = USUAL_GROWTH
    else:
        growth = WIDENED_GROWTH.get(bits or 0, USUAL_GROWTH)
    weights = round(size * growth)
    return weights + min(weights, CONTEXT_BYTES)
