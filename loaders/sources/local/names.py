"""Finds a name in a listing. It only compares, so a name can never reach a path that is not listed."""

from collections.abc import Sequence

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.shards import model_stem
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.stores import LLAMA_CPP
from halfbyte.loaders.sources.quantizations import (
    GgufFiles,
    are_one_model,
    choose,
    has_suffix,
    labels,
    matching,
)

MAX_NAME_LENGTH = 1024
MOST_NAMED = 40  # in a message


def named(models: Sequence[LocalModel], name: str, bits: int | None = None) -> LocalModel | None:
    """The model that a name means, in any letter case. It raises if the name could mean several.

    `bits` is --gptq-bits, which chooses among quantizations where the name does not.
    """
    if not name or len(name) > MAX_NAME_LENGTH:
        return None
    if exact := next((model for model in models if model.name == name), None):
        return exact
    folded, (group, _, tag) = name.casefold(), name.rpartition(":")
    hub = HubModel.parse(name)
    return (
        _only(name, [model for model in models if model.name.casefold() == folded], bits)
        or (held(models, hub, bits) if hub else None)
        or pick(_group(models, name), name, None, bits)
        or _only(name, [model for model in models if _has_alias(model, folded)], bits)
        or (_with(_group(models, group), group, tag, bits) if tag else None)
        or (named(models, group, bits) if tag == "latest" else None)  # as Ollama's clients add it
    )


def held(models: Sequence[LocalModel], hub: HubModel, bits: int | None = None) -> LocalModel | None:
    """A whole copy of a Hub model: our download of it, or else another program's."""
    whole = [model for model in models if not model.problem]
    for reading in filter(None, (hub, hub.without_branch())):
        own = reading.repo_id if reading.is_on_main else f"{reading.repo_id}:{reading.branch}"
        groups = [_group(whole, name) for name in (reading.folder_name, own)]
        if reading.quantization:
            groups.insert(1, _group(whole, reading.gguf_folder_name))
        # llama.cpp once kept its downloads side by side, as ORG_NAME_FILE.gguf.
        prefix = f"{reading.folder_name}_".casefold()
        flat = [
            model for model in whole if model.store == LLAMA_CPP and model.name.casefold().startswith(prefix)
        ]
        for members in groups:
            if found := _with(members, hub.repo_id, reading.quantization, bits):
                return found
        wanted = reading.quantization
        wanted = prefix + wanted.replace("/", "_") if wanted and has_suffix(wanted) else wanted
        if found := _with(flat, hub.repo_id, wanted, bits):
            return found
    return None


def pick(members: Sequence[LocalModel], owner: str, tag: str | None, bits: int | None) -> LocalModel | None:
    """One of a folder's models: the quantization with `tag`, or else the folder's own weights or default."""
    nearest = [model for model in members if model.root == members[0].root]
    if not tag and all(model.gguf for model in nearest) and not are_one_model(_ggufs(nearest)):
        raise _ambiguous(owner, nearest)
    found = _with(members, owner, tag, bits)
    if not found and (ggufs := _ggufs(members)):
        raise LoadError(f"{owner} has no {tag}; its quantizations are {', '.join(labels(ggufs))}")
    return found


def refuse_unknown_tag(models: Sequence[LocalModel], name: str) -> None:
    """Raises with the tags that there are, if only the tag of NAME:TAG is wrong or missing."""
    group, _, tag = name.rpartition(":")
    if group and tag:
        pick(_group(models, group), group, tag, None)
    prefix = f"{group or name}:".casefold()
    if others := [model for model in models if model.name.casefold().startswith(prefix)]:
        raise LoadError(f"no model {name!r} here; give one of {some_names(others)}")


def some_names(models: Sequence[LocalModel]) -> str:
    rest = f" and {len(models) - MOST_NAMED} more" if len(models) > MOST_NAMED else ""
    return ", ".join(model.name for model in models[:MOST_NAMED]) + rest


def _group(models: Sequence[LocalModel], name: str) -> list[LocalModel]:
    folded = name.casefold()
    return [model for model in models if model.group and model.group.casefold() == folded]


def _ggufs(models: Sequence[LocalModel]) -> list[GgufFiles]:
    return [model.gguf for model in models if model.gguf]


def _with(
    members: Sequence[LocalModel], owner: str, wanted: str | None, bits: int | None
) -> LocalModel | None:
    """The best of the members that suit `wanted`, from the first model folder or store that has any."""
    for root in dict.fromkeys(model.root for model in members):
        near = [model for model in members if model.root == root]
        if not wanted and (folder := next((model for model in near if not model.gguf), None)):
            return folder
        if (ggufs := _ggufs(near)) and (not wanted or matching(ggufs, wanted)):
            chosen = choose(ggufs, owner, wanted, bits)
            return next(model for model in near if model.gguf is chosen)
    return None


def _has_alias(model: LocalModel, folded: str) -> bool:
    """A GGUF's aliases have no suffix, and stand for any of its shards."""
    return any(alias.casefold() in (folded, model_stem(folded)) for alias in model.aliases)


def _only(name: str, found: Sequence[LocalModel], bits: int | None) -> LocalModel | None:
    nearest = [model for model in found if model.root == found[0].root]
    if len(nearest) > 1 and not (
        nearest[0].group and all(each.group == nearest[0].group for each in nearest)
    ):
        raise _ambiguous(name, nearest)
    return _with(nearest, name, None, bits)


def _ambiguous(name: str, models: Sequence[LocalModel]) -> LoadError:
    return LoadError(f"{name} could mean several models; give one of {some_names(models)}")
