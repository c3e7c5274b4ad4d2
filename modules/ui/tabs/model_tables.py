"""The Models tab's two tables as HTML: the local models, and a repository's quantizations."""

from collections.abc import Collection, Sequence
from html import escape

from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.serving.catalog import CatalogEntry
from halfbyte.modules.serving.model_jobs import RepositoryOffers
from halfbyte.modules.serving.naming import NOUNS
from halfbyte.modules.serving.page_advice import for_page
from halfbyte.modules.ui.formatting import bar, size


def models_table(rows: Sequence[str], free: int) -> str:
    return _table("models", ("Model", "Family", "Format", "Bits", "On disk"), rows, free) if rows else ""


def model_row(
    model: LocalModel,
    origin: str | None,
    entry: CatalogEntry | str | None,
    pooled: Supervisor | None,
    is_default: bool,
    free: int,
    may_delete: bool,
) -> str:
    """`entry` is None while the model is still being read, and `pooled` unless it has been loaded."""
    name = escape(model.name)
    role = None if model.task == "generate" else NOUNS[model.task].capitalize()
    about = " · ".join(filter(None, (role, origin)))
    notes = f'<small class="origin">{escape(about)}</small>' if about else ""
    if pooled:
        notes += f'<small class="loaded">{escape(_presence(pooled, is_default))}</small>'
        if pooled.info and (cost := pooled.info.rounding_note):
            notes += f'<small class="cost">{escape(for_page(cost + "."))}</small>'
        if pooled.info and (cut := pooled.info.context_note):
            notes += f'<small class="cut">{escape(for_page(cut + "."))}</small>'
        action = _button("Unload", model.name, model.name)
        if pooled.info and pooled.needs.task == "generate" and not is_default:
            action = _button("Use", model.name, f"{model.name} in the chat", "plain") + action
    else:
        action = _button("Load", model.name, model.name)
    if problem := model.problem or (isinstance(entry, str) and entry.replace(str(model.path), model.name)):
        cells = f'<td colspan="5" class="failure">{escape(for_page(problem))}</td>'
    elif isinstance(entry, CatalogEntry):
        kind = f"GGUF {model.gguf.tag or entry.file_type or ''}".strip() if model.gguf else entry.format
        texts = entry.family, kind, f"{entry.bits}-bit", size(entry.size_bytes)
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        is_short = entry.memory_bytes > free and not pooled
        need = bar(entry.memory_bytes / max(free, 1)) + size(entry.memory_bytes) + ", too much" * is_short
        if pooled and pooled.worker and pooled.worker.info:
            need = f"{size(pooled.worker.memory_bytes())} in use"
        cells += f'<td class="need{" failure" * is_short}">{need}</td>'
    else:
        cells = '<td colspan="5" class="quiet">Reading…</td>'
    action = "" if model.problem and not pooled else action
    if may_delete and not pooled:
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


def _presence(model: Supervisor, is_default: bool) -> str:
    if model.state == "loading" or model.info is None:
        return "Loading…"
    words = {
        "ready": f"Loaded as {model.info.summary}",
        "idle": "Idle, and loads again when it is asked",
        "failed": f"It did not load again: {for_page(model.failure or '')}",
    }
    return words[model.state] + " · used in the chat" * is_default


def _button(verb: str, name: str, label: str, style: str = "button") -> str:
    attributes = f'data-name="{escape(name)}" data-action="{verb.lower()}"'
    return f'<button class="{style}" {attributes} aria-label="{verb} {escape(label)}">{verb}</button>'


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
