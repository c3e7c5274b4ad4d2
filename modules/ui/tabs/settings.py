"""The Settings tab. Each control saves as it changes."""

import functools
import json
import time
from typing import Any

import gradio as gr

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.documents import one_line
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.library.presets import BUILT_IN
from halfbyte.modules.ui.tabs.callbacks import (
    Callbacks,
    Interaction,
    Updates,
    button,
    confirming_deletion,
    dropdown,
    exporting,
    importing,
    script,
    title_row,
    widget,
)

# Sampling's field -> label, what it does, and the slider's minimum, maximum and step.
COMMON = {
    "temperature": ("Temperature", "Higher is more varied; 0 is always the same", 0, 2, 0.01),
    "top_p": ("Top-p", "Keeps the likeliest tokens up to this share", 0, 1, 0.01),
    "top_k": ("Top-k", "Keeps this many tokens; 0 is off", 0, 200, 1),
    "min_p": ("Min-p", "Drops tokens this far below the best", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", "1 is off", 1, 1.5, 0.01),
}
RARE = {
    "repetition_penalty_range": ("Penalty range", "Recent tokens that count; 0 is all", 0, 8192, 64),
    "presence_penalty": ("Presence penalty", "For any token that has appeared", -2, 2, 0.05),
    "frequency_penalty": ("Frequency penalty", "For each time that it has appeared", -2, 2, 0.05),
    "typical_p": ("Typical-p", "1 is off", 0, 1, 0.01),
    "no_repeat_ngram_size": ("No-repeat n-gram", "Bans repeated runs of this length", 0, 20, 1),
    "dry_multiplier": ("DRY multiplier", "Discourages repeated phrases; 0 is off", 0, 5, 0.05),
    "dry_base": ("DRY base", "How fast that grows with their length", 1, 4, 0.05),
    "dry_allowed_length": ("DRY allowed length", "Repeats this short go free", 1, 20, 1),
    "dry_penalty_last_n": ("DRY range", "Recent tokens that count; 0 is all", 0, 8192, 64),
    "xtc_probability": ("XTC probability", "How often the top choices are dropped", 0, 1, 0.01),
    "xtc_threshold": ("XTC threshold", "What counts as a top choice", 0, 0.5, 0.01),
}
SYSTEM_PROMPT = "custom_system_message"
TOKEN_COUNTS = ("max_new_tokens", "truncation_length")
MODES = [("The model's chat template", "instruct"), ("Named speakers", "chat")]
THEMES = [("As the system", "system"), ("Light", "light"), ("Dark", "dark")]


class SettingsTab:
    def __init__(self, callbacks: Callbacks, tab: gr.Tab) -> None:
        self._workspace = callbacks.site.workspace
        self._presets = callbacks.site.workspace.presets
        hint = "Changes are saved as you make them, and apply to the next reply."
        load_settings, export_settings = title_row("Settings", hint, "Import settings", "Export settings")
        with gr.Row(elem_classes="split"):
            with gr.Column(min_width=300, elem_classes="card"):
                self.fields = _chat_fields()
                self.saved_prompt = widget("system_prompt", "{}", html_template="", elem_id="saved-prompt")
            with gr.Column(min_width=300, elem_classes="card"):
                self.preset = dropdown("Sampling preset")
                self.sliders = _sliders(COMMON)
                with gr.Accordion("More samplers", open=False):
                    self.sliders |= _sliders(RARE)
                    self.temperature_last = gr.Checkbox(label="Apply the temperature last")
                self.preset_name = gr.Textbox(label="Save these values as", placeholder="A name", max_lines=1)
                with gr.Row(elem_classes="buttons"):
                    save, load, export, delete = map(button, ("Save preset", "Import", "Export", "Delete"))

        on, shown = (
            callbacks.in_thread,
            [self.preset, self.preset_name, self.temperature_last, *self.sliders.values()],
        )
        everything = [*shown, *self.fields.values()]
        opened, prompt = on(tab.select, self._show, [], everything), [self.fields[SYSTEM_PROMPT]]
        callbacks.in_browser(
            opened.then, f"text => {script('system_prompt', 'withDraft(text)')}", prompt, prompt
        )
        for key, control in (
            self.fields | self.sliders | {"temperature_last": self.temperature_last}
        ).items():
            # A text box's `input` misses pasting and deleting. Its `change` also follows our own updates.
            trigger = control.change if isinstance(control, gr.Textbox) else control.input
            change = functools.partial(self._change, key)
            on(
                trigger,
                change,
                [control],
                [self.saved_prompt] * (key == SYSTEM_PROMPT),
                trigger_mode="always_last",
            )
        on(self.preset.select, self._choose, [self.preset], shown)
        on(save.click, self._save, [self.preset_name], shown)
        on(delete.click, self._delete, [self.preset], shown, js=confirming_deletion("preset"))
        on(load.click, self._choose, [self.preset], shown, js=importing("preset"))
        from_file = importing("settings")
        on(
            load_settings.click,
            lambda interaction, _: self._show(interaction),
            [self.preset],
            everything,
            js=from_file,
        )
        callbacks.in_browser(export.click, exporting("preset"), [self.preset])
        callbacks.in_browser(export_settings.click, exporting("settings"), [self.preset])

    def _show(self, interaction: Interaction) -> Updates:
        values = dict(interaction.visitor.account.preferences.document())
        values["stopping_strings"] = json.dumps(values["stopping_strings"], ensure_ascii=False)[1:-1]
        return {control: values[key] for key, control in self.fields.items()} | self._show_sampling(
            interaction
        )

    def _show_sampling(self, interaction: Interaction) -> Updates:
        account = interaction.visitor.account
        name, values = account.preset[0], account.sampler_values
        updates: Updates = {
            self.preset: gr.update(choices=self._presets.names(), value=name),
            self.preset_name: "" if name in BUILT_IN else name,
            self.temperature_last: values["temperature_last"],
        }
        for key, slider in self.sliders.items():
            low, high = min(slider.minimum, values[key]), max(slider.maximum, values[key])
            updates[slider] = gr.update(value=values[key], minimum=low, maximum=high)
        return updates

    def _change(self, key: str, interaction: Interaction, value: object) -> Updates:
        account, info = interaction.visitor.account, self._workspace.engine.info
        try:
            changed = value is not None and account.change({key: value})  # None is a half-typed number
        except HalfbyteError as error:
            kept = {**account.preferences.document(), **account.sampler_values}[key]
            raise ActionError(f"{error}. It is still {json.dumps(kept, ensure_ascii=False)}") from None
        if changed and info and key in TOKEN_COUNTS and getattr(account.preferences, key) > info.context_size:
            interaction.notify(f"Saved, but the loaded model's context ends at {info.context_size:,} tokens")
        elif changed:
            interaction.notify("Saved")
        return (
            {self.saved_prompt: json.dumps({"text": value, "time": time.time()})}
            if key == SYSTEM_PROMPT
            else {}
        )

    def _choose(self, interaction: Interaction, name: str | None) -> Updates:
        if name:
            self._presets.get(name)
            interaction.visitor.account.change({"preset": name})
        return self._show_sampling(interaction)

    def _save(self, interaction: Interaction, typed: str | None) -> Updates:
        interaction.visitor.require_editor()
        name = one_line(typed or "")
        self._workspace.save_preset(interaction.visitor.account, name)
        interaction.notify(f"Saved the preset {name}")
        return self._choose(interaction, name)

    def _delete(self, interaction: Interaction, name: str) -> Updates:
        if not name:
            return {}
        interaction.visitor.require_editor()
        self._presets.delete(name)
        interaction.notify(f"Deleted the preset {name}")
        return self._choose(interaction, interaction.visitor.account.preset[0])


def _chat_fields() -> dict[str, Any]:
    """By the keys of a settings file."""
    fields: dict[str, Any] = {}
    hint = "Comes first in every chat, and is never dropped to fit the context."
    fields[SYSTEM_PROMPT] = gr.Textbox(
        label="System prompt", info=hint, lines=4, max_lines=12, elem_id="system-prompt"
    )
    with gr.Row():
        fields["name1"] = gr.Textbox(label="Your name", max_lines=1, min_width=120)
        fields["name2"] = gr.Textbox(label="Assistant's name", max_lines=1, min_width=120)
    hint = "A model with no template always gets named speakers."
    fields["mode"] = dropdown("Prompt format", MODES, info=hint)
    with gr.Row():
        fields["max_new_tokens"] = gr.Number(
            label="Longest reply", info="Tokens; 0 is no limit", min_width=120
        )
        fields["truncation_length"] = gr.Number(label="Context limit", info="0 is the model's", min_width=120)
        fields["seed"] = gr.Number(label="Seed", info="-1 is random", min_width=120)
    hint = 'In quotes, between commas: "\\nYou:", "END"'
    fields["stopping_strings"] = gr.Textbox(label="Stop strings", info=hint, max_lines=1)
    fields["theme"] = dropdown("Theme", THEMES)
    return fields


def _sliders(rows: dict[str, Any]) -> dict[str, gr.Slider]:
    return {
        key: gr.Slider(low, high, step=step, label=label, info=info, buttons=[], interactive=True)
        for key, (label, info, low, high, step) in rows.items()
    }
