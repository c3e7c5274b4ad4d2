"""The Characters tab: a list, and a form for the one that is chosen."""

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
    script,
    title_row,
    widget,
)


class CharactersTab:
    def __init__(self, callbacks: Callbacks, tab: gr.Tab) -> None:
        self._characters = callbacks.site.workspace.characters
        hint = "Who the model plays. Import Tavern cards (PNG or JSON) and YAML files."
        load, new = title_row("Characters", hint, "Import", "New character")
        with gr.Row(elem_classes="split"):
            with gr.Column(scale=1, min_width=220):
                self.listing = widget("choices")
            with gr.Column(scale=3, min_width=300, elem_classes="card"):
                self.chosen = gr.Textbox(visible="hidden")  # its name when the form was filled
                with gr.Row():
                    self.name = gr.Textbox(label="Name", max_lines=1)
                    self.user_name = gr.Textbox(label="Calls you", placeholder="As in Settings", max_lines=1)
                hint = "Persona, scenario and examples. {{char}} and {{user}} stand for the two names."
                self.context = gr.Textbox(label="Context", info=hint, lines=8, max_lines=16)
                self.greeting = gr.Textbox(label="Greeting", info="The first thing that it says.", lines=3)
                with gr.Row(elem_classes="buttons"):
                    save = button("Save", variant="primary")
                    self.stored = chat, export, delete = [
                        button(label, visible=False) for label in ("Start a chat", "Export", "Delete")
                    ]

        fields = [self.name, self.context, self.greeting, self.user_name]
        shown = [self.listing, self.chosen, *fields, *self.stored]
        on, chosen = callbacks.on, [self.chosen]
        on(tab.select, lambda interaction, name: {self.listing: self._list(name)}, chosen, shown)
        on(self.listing.select, lambda interaction: self._show(interaction.data["name"]), [], shown)
        on(new.click, lambda interaction: self._show(""), [], shown)
        on(save.click, self._save, [*chosen, *fields], shown)
        on(delete.click, self._delete, chosen, shown, js=confirming_deletion("character"))
        on(
            load.click,
            lambda interaction, name: name and self._show(name),
            chosen,
            shown,
            js=importing("character"),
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
            **{control: gr.update(visible=bool(name)) for control in self.stored},
        }

    def _save(self, interaction: Interaction, chosen: str | None, *fields: str | None) -> Updates:
        interaction.visitor.require_editor()
        name, context, greeting, user_name = (
            replace_lone_surrogates(field or "").strip() for field in fields
        )
        character = Character(one_line(name), context, greeting, user_name)
        self._characters.save(character, replacing=chosen or None)
        interaction.notify(f"Saved {character.name}")
        return self._show(character.name)

    def _delete(self, interaction: Interaction, name: str) -> Updates:
        if not name:
            return {}
        interaction.visitor.require_editor()
        self._characters.delete(name)
        interaction.notify(f"Deleted {name}. Its chats stay.")
        return self._show("")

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
