"""What a generation reports: one Started, any number of Progress and Deltas, then one Finished."""

from dataclasses import dataclass, field
from typing import Literal

from halfbyte.modules.engine.request import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class Started:
    model: str
    prompt_tokens: int
    seed: int
    dropped_messages: int = 0  # old messages that were left out to fit the context
    dropped_tokens: int = 0  # likewise, from the start of a text
    warnings: tuple[str, ...] = ()  # sentences on what this model cannot honour

    @property
    def notes(self) -> list[str]:
        """All that the caller should be told."""
        notes = list(self.warnings)
        if self.dropped_messages:
            notes.append(f"{self.dropped_messages} old messages were left out to fit the context")
        if self.dropped_tokens:
            notes.append(f"The first {self.dropped_tokens} tokens were left out to fit the context")
        return notes


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a prompt of several steps has come, if the request asks."""

    done_tokens: int  # computed or reused
    prompt_tokens: int
    reused_tokens: int


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token under the model's own distribution, before penalties, temperature and truncation."""

    id: int
    piece: bytes  # may be part of a character
    logprob: float | None  # None for a prompt's first token
    alternatives: tuple["ScoredToken", ...] = ()  # the likeliest tokens at this position, best first
    offset: int = 0  # the characters of the text that come before it


@dataclass(frozen=True, slots=True)
class Delta:
    text: str  # whole characters, and never a part of a stop string
    tokens: tuple[ScoredToken, ...] = ()  # only if the request asks for logprobs
    reasoning: str = ""  # more of a thought, which comes before `text`


@dataclass(frozen=True, slots=True)
class Timings:
    """A generation's counts and times, under llama.cpp's field names."""

    cache_n: int  # prompt tokens whose keys and values were reused
    prompt_n: int  # prompt tokens that were computed
    prompt_ms: float  # from the request's first step until its first token
    predicted_n: int  # tokens made, an end-of-text token included
    predicted_ms: float  # from the first token until the last
    total_ms: float  # from submission until the end, with any wait in the queue
    first_token_ms: float = 0.0  # from submission until the first token

    @property
    def prompt_per_second(self) -> float:
        return _rate(self.prompt_n, self.prompt_ms)

    @property
    def predicted_per_second(self) -> float:
        """The rate of decoding. The first token comes out of the prompt's time, so it does not count."""
        return _rate(self.predicted_n - 1, self.predicted_ms)

    @property
    def tokens_per_second(self) -> float:
        """Tokens made over the whole time, as in the log."""
        return _rate(self.predicted_n, self.total_ms)


@dataclass(frozen=True, slots=True)
class Finished:
    reason: FinishReason
    timings: Timings
    calls: tuple[ToolCall, ...] = ()  # whole, unless a required one was cut short
    stop_string: str | None = None  # the request's own, if one ended the reply
    reasoning_tokens: int = 0


Event = Started | Progress | Delta | Finished


@dataclass(slots=True)
class Activity:
    """What an engine has done since it was last asked, and how full it is now."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompts that were reused
    generated_tokens: int = 0
    preemptions: int = 0
    crashes: int = 0
    first_token_seconds: list[float] = field(default_factory=list)
    endings: list[str] = field(default_factory=list)  # a FinishReason or "error" for each request
    running: int = 0
    used_pages: int = 0
    pages: int = 0


def _rate(tokens: int, milliseconds: float) -> float:
    return 1000 * tokens / milliseconds if tokens > 0 and milliseconds > 0 else 0.0
