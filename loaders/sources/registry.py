"""The registry of sources. It stands apart from the package, whose `locate` must import no torch."""

from collections.abc import Callable
from pathlib import Path

from halfbyte.loaders.sources import fastertransformer, folder, gguf_source
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.source import Source

# Given a path, the flags and the number of ranks, a finder gives the copies there, or none if the path is
# not of its kind. The first to give any has the path; the last takes every path.
Finder = Callable[[Path, WeightChoice, int], list[Source]]
FINDERS: tuple[Finder, ...] = (gguf_source.find, fastertransformer.find, folder.find)


def find_sources(path: Path, choice: WeightChoice, ranks: int = 1) -> list[Source]:
    """The copies of the model at a result of `find_model`, the likeliest to suit `choice` first."""
    return next(filter(None, (find(path, choice, ranks) for find in FINDERS)))
