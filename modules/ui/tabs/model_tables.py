"""The Models tab's two tables as HTML: the local models, and a repository's quantizations."""

from collections.abc import Collection, Sequence
from html import escape

from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.serving.catalog import CatalogEntry
from halfbyte.modules.serving.model_jobs import RepositoryOffers
from halfbyte.modules.serving.page_advice import for_page
from halfbyte.modules.ui.formatting import bar, size


def models_table(rows: Sequence[str], free: int) -> str:
    return _table("models", ("Model", "Family", "Format", "Bits", "On disk"), rows, free) if rows else ""


def model_row(
    model: LocalModel,
    origin: str | None,
    entry: CatalogEntry | str | None,
    loaded: ModelInfo | None,
    free: int,
    may_delete: bool,
) -> str:
    """`entry` is None while the model is still being read."""
    name = escape(model.name)
    notes = f'<small class="origin">{escape(origin)}</small>' if origin else ""
    if info := loaded if loaded and loaded.name == model.name else None:
        notes += f'<small class="loaded">Loaded as {escape(info.summary)}</small>'
        action = '<button class="button" data-name="">Unload</button>'
    else:
        action = _button("Load", model.name, model.name)
    if problem := model.problem or (isinstance(entry, str) and entry.replace(str(model.path), model.name)):
        cells = f'<td colspan="5" class="failure">{escape(for_page(problem))}</td>'
    elif isinstance(entry, CatalogEntry):
        kind = f"GGUF {model.gguf.tag or entry.file_type or ''}".strip() if model.gguf else entry.format
        texts = entry.family, kind, f"{entry.bits}-bit", size(entry.size_bytes)
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        is_short = entry.memory_bytes > free and not info
        need = bar(entry.memory_bytes / max(free, 1)) + size(entry.memory_bytes) + ", too much" * is_short
        cells += f'<td class="need{" failure" * is_short}">{need}</td>'
    else:
        cells = '<td colspan="5" class="quiet">Reading…</td>'
    action = "" if model.problem and not info else action
    if may_delete and not info:
        action = _delete_button(model) + action
    return f'<tr><th scope="row">{name}{notes}</th>{cells}<td class="action">{action}</td></tr>'


def offers_table(repository: RepositoryOffers, here: Collection[str], free: int) -> str:
    """`here` has the `model` of each offer that is on this machine already."""
    rows = []
    for offer in repository.offers:
        label, is_short = escape(offer.label), offer.memory_bytes > free
        note = '<small class="origin">The default</small>' * offer.is_default
        action = _button("Download", offer.model, offer.label)
        if offer.model in here:
            action = '<span class="quiet">On disk</span>'
        verdict = f"{size(offer.memory_bytes)}, {'too much' if is_short else 'fits'}"
        rows.append(
            f'<tr><th scope="row">{label}{note}</th><td>{size(offer.size_bytes)}</td>'
            f'<td class="need{" failure" * is_short}">{verdict}</td>'
            f'<td class="action">{action}</td></tr>'
        )
    return (
        f'<div class="heading"><h2>{escape(repository.name)}</h2>'
        "<p>Larger ones are more accurate and slower. Memory is an estimate.</p></div>"
        + _table("models quantizations", ("Quantization", "Size"), rows, free)
    )


def _button(verb: str, name: str, label: str) -> str:
    attributes = f'data-name="{escape(name)}" aria-label="{verb} {escape(label)}"'
    return f'<button class="button" {attributes}>{verb}</button>'


def _delete_button(model: LocalModel) -> str:
    what = model.path if model.gguf else f"the folder {model.path}, with all that is in it"
    question = f"Delete {model.name}?\n\nThis removes {what}. It cannot be undone."
    return (
        f'<button class="plain" data-name="{escape(model.name)}" data-action="delete" '
        f'data-confirm="{escape(question)}" aria-label="Delete {escape(model.name)}">Delete</button>'
    )


def _table(classes: str, labels: Sequence[str], rows: Sequence[str], free: int) -> str:
    head = "".join(f"<th>{label}</th>" for label in labels)
    head += f'<th class="free">Memory, of {size(free)} free</th><th></th>'
    return f'<table class="{classes}"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
