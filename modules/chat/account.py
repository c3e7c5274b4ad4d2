"""A user's account: their chats, settings, notebook and recent speeds."""

import dataclasses
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from halfbyte.modules.chat.generation import Generation
from halfbyte.modules.chat.history import History
from halfbyte.modules.engine.request import Chat, Request
from halfbyte.modules.library.documents import Document
from halfbyte.modules.library.errors import ActionError, NotFound
from halfbyte.modules.library.preferences import Preferences, parse_preferences
from halfbyte.modules.library.presets import DEFAULT_PRESET, NEUTRAL, Presets, Values, to_sampling

RECENT_SPEEDS = 200
FEWEST_TOKENS_TIMED = 4


@dataclass(frozen=True, slots=True)
class Speed:
    """One reply's point in the plot of speed against context length."""

    model: str
    context_tokens: int  # halfway through the reply
    tokens_per_second: float  # of decoding alone


class Account:
    """One user's history and settings, and the requests that those settings make. Use it in a thread."""

    def __init__(
        self, history: History, defaults: Preferences, presets: Presets, model_sampling: Mapping[str, float]
    ) -> None:
        """`model_sampling` is the sampling defaults of the model that is loaded."""
        self.history = history
        self._defaults = defaults
        self._presets = presets
        self._model_sampling = model_sampling

    @property
    def preferences(self) -> Preferences:
        """A change is kept with the default that it replaced, and lapses when that default changes."""
        defaults = dataclasses.asdict(self._defaults)
        changes = self.history.get_value("preferences", {})
        standing = {
            key: new for key, (old, new) in changes.items() if key in defaults and defaults[key] == old
        }
        return dataclasses.replace(self._defaults, **standing)

    def change(self, document: Document) -> bool:
        """Takes what a settings file may hold, and says whether that made a difference.

        Choosing a preset drops the changes that were made to the last one.
        """
        try:
            changes = parse_preferences(document)
        except ValueError as error:
            raise ActionError(str(error)) from None
        with self.history.lock:
            current = self.preferences
            if "sampling" in changes and "preset" not in changes:
                changes["sampling"] = current.sampling | changes["sampling"]
            changes = {key: value for key, value in changes.items() if value != getattr(current, key)}
            self.apply(changes)
        return bool(changes)

    def apply(self, changes: dict[str, Any]) -> None:
        pairs = {key: (getattr(self._defaults, key), value) for key, value in changes.items()}
        with self.history.lock:
            self.history.set_value("preferences", self.history.get_value("preferences", {}) | pairs)

    @property
    def preset(self) -> tuple[str, Values]:
        """The chosen one, or the default if that has gone."""
        try:
            name = self.preferences.preset
            return name, self._presets.get(name)
        except NotFound:
            return DEFAULT_PRESET, self._presets.get(DEFAULT_PRESET)

    def missing_choices(self, characters: Container[str]) -> list[str]:
        """The preset and the character that the settings name, if they are not there."""
        preferences, missing = self.preferences, []
        if preferences.preset != self.preset[0]:
            missing.append(f"preset (there is none called {preferences.preset})")
        if preferences.character and preferences.character not in characters:
            missing.append(f"character (there is none called {preferences.character})")
        return missing

    @property
    def sampler_values(self) -> Values:
        """What the sliders show."""
        return {**NEUTRAL, **self._model_sampling, **self._chosen_values}

    @property
    def _chosen_values(self) -> Values:
        return {**self.preset[1], **self.preferences.sampling}

    def request(self, prompt: str | Chat, **changes: Any) -> Request:
        """A request with this user's settings."""
        preferences, chosen = self.preferences, self._chosen_values
        request = Request(
            prompt,
            max_tokens=preferences.max_new_tokens or None,
            sampling=to_sampling(chosen, None if preferences.seed < 0 else preferences.seed),
            stop=tuple(preferences.stopping_strings),
            context_limit=preferences.truncation_length or None,
            unset_samplers=frozenset(NEUTRAL.keys() - chosen),
        )
        return dataclasses.replace(request, **changes)

    def speeds(self) -> list[Speed]:
        return [Speed(*fields) for fields in self.history.get_value("speeds", [])]

    def record_speed(self, generation: Generation, model: str) -> None:
        if (
            generation.started
            and generation.finished
            and generation.finished.timings.predicted_n >= FEWEST_TOKENS_TIMED
        ):
            timings = generation.finished.timings
            speed = (
                model,
                generation.started.prompt_tokens + timings.predicted_n // 2,
                timings.predicted_per_second,
            )
            with self.history.lock:
                speeds = [*self.history.get_value("speeds", []), speed]
                self.history.set_value("speeds", speeds[-RECENT_SPEEDS:])
