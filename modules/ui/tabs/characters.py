"""The Characters tab: a list, and a form for the one that is chosen.

The server fills the form with what is stored, and characters.js then lays the user's draft over that.
"""

import dataclasses
import json
from html import escape
from urllib.parse import quote

import gradio as gr

from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.documents import one_line, replace_lone_surrogates
from halfbyte.modules.ui.tabs.callbacks import (
    Callbacks,
    Interaction,
    Updates,
    button,
    confirming_deletion,
    exporting,
    importing,
    markup,
    script,
    title_row,
    widget,
)


class CharactersTab:
    def __init__(self, callbacks: Callbacks, tab: gr.Tab) -> None:
        self._workspace = callbacks.site.workspace
        self._characters = callbacks.site.workspace.characters
        hint = "Who the model plays. Import Tavern cards (PNG or JSON) and YAML files."
        load, new = title_row("Characters", hint, "Import", "New character")
        with gr.Row(elem_classes="split"):
            with gr.Column(scale=1, min_width=220):
                self.listing = widget("choices")
            with gr.Column(scale=3, min_width=300, elem_classes="card"):
                # Its name when the form was filled; and the draft that was just saved or deleted, as JSON.
                self.chosen = gr.Textbox(visible="hidden", elem_id="character-chosen")
                self.settled = gr.Textbox(visible="hidden")
                with gr.Row():
                    self.name = gr.Textbox(label="Name", max_lines=1, elem_id="character-name")
                    self.user_name = gr.Textbox(
                        label="Calls you",
                        placeholder="As in Settings",
                        max_lines=1,
                        elem_id="character-user-name",
                    )
                hint = "Persona, scenario and examples. {{char}} and {{user}} stand for the two names."
                self.context = gr.Textbox(
                    label="Context", info=hint, lines=8, max_lines=16, elem_id="character-context"
                )
                self.greeting = gr.Textbox(
                    label="Greeting",
                    info="The first thing that it says.",
                    lines=3,
                    elem_id="character-greeting",
                )
                self.extras = markup(visible=False)
                drafts = widget("characters", html_template="", elem_id="character-drafts")
                with gr.Row(elem_classes="buttons"):
                    save = button("Save", variant="primary")
                    self.stored = chat, export, delete = [
                        button(label, visible=False) for label in ("Start a chat", "Export", "Delete")
                    ]

        fields = [self.name, self.context, self.greeting, self.user_name]
        shown = [self.listing, self.chosen, self.settled, self.extras, *fields, *self.stored]
        on, chosen = callbacks.in_thread, [self.chosen]
        with_draft = f"(...values) => {script('characters', 'withDraft(...values)')}"
        for event in (
            on(tab.select, lambda interaction, name: {self.listing: self._list(name)}, chosen, shown),
            on(self.listing.select, lambda interaction: self._show(interaction.data["name"]), [], shown),
            on(new.click, lambda interaction: self._show(""), [], shown),
            on(save.click, self._save, [*chosen, *fields], shown),
            on(delete.click, self._delete, chosen, shown, js=confirming_deletion("character")),
            on(
                load.click,
                lambda interaction, name: name and self._show(name),
                chosen,
                shown,
                js=importing("character"),
            ),
            on(drafts.select, lambda interaction, name: self._show(name or ""), chosen, shown),
        ):
            callbacks.in_browser(
                event.then, with_draft, [self.settled, *chosen, *fields], [self.settled, *fields]
            )
        callbacks.in_browser(chat.click, f"name => {script('page', 'startChat(name)')}", chosen)
        callbacks.in_browser(export.click, exporting("character"), chosen)

    def _show(self, name: str) -> Updates:
        character = self._characters.get(name) if name else Character("")
        return {
            self.listing: self._list(name),
            self.chosen: name,
            self.name: character.name,
            self.context: character.context,
            self.greeting: character.greeting,
            self.user_name: character.user_name,
            self.extras: gr.update(value=(extras := _extras(character)), visible=bool(extras)),
            **{control: gr.update(visible=bool(name)) for control in self.stored},
        }

    def _save(self, interaction: Interaction, chosen: str | None, *fields: str | None) -> Updates:
        interaction.visitor.require_editor()
        name, context, greeting, user_name = (
            replace_lone_surrogates(field or "").strip() for field in fields
        )
        stored = self._characters.get(chosen) if chosen and chosen in self._characters else Character("")
        character = dataclasses.replace(
            stored, name=one_line(name), context=context, greeting=greeting, user_name=user_name
        )
        self._workspace.save_character(character, replacing=stored.name or None)
        interaction.notify(f"Saved {character.name}")
        settled = {"name": chosen or "", "fields": [field or "" for field in fields]}
        return self._show(character.name) | {self.settled: json.dumps(settled)}

    def _delete(self, interaction: Interaction, name: str) -> Updates:
        if not name:
            return {}
        interaction.visitor.require_editor()
        self._characters.delete(name)
        interaction.notify(f"Deleted {name}. Its chats stay.")
        return self._show("") | {self.settled: json.dumps({"name": name})}

    def _list(self, chosen: str | None) -> str:
        rows = []
        for name, has_picture in self._characters.gallery().items():
            face = f'<img alt="" loading="lazy" src="ui/picture?name={quote(name, safe="")}">'
            rows.append(
                f'<button data-name="{escape(name)}" aria-current="{str(name == chosen).lower()}">'
                f'<span class="face" aria-hidden="true">{face if has_picture else escape(name[0])}</span>'
                f"<span>{escape(name)}</span></button>"
            )
        empty = '<p class="quiet">No characters yet. Fill in the form, or import a card.</p>'
        return f'<div class="people">{"".join(rows) or empty}</div>'


def _extras(character: Character) -> str:
    """A note on what the character has beyond the form."""
    counts = {
        "alternate greetings": len(character.alternate_greetings),
        "lorebook entries": len(character.lorebook.entries),
    }
    listing = ", ".join(f"{kind} ({count})" for kind, count in counts.items() if count)
    return listing and f'<p class="quiet">Also in use: {listing}. Change those in its file.</p>'
