"""The replies of completion and infill, whole and streamed, made from the engine's events."""

import json
import math
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from halfbyte.modules.api.errors import Json, llama_cpp_error
from halfbyte.modules.api.json_pieces import Items, pieces_response
from halfbyte.modules.api.llamacpp.bodies import Body
from halfbyte.modules.api.logprobs import finite_logprob
from halfbyte.modules.api.streaming import Stream
from halfbyte.modules.engine.events import Delta, Finished, Progress, ScoredToken, Started, Timings
from halfbyte.modules.serving.output import Events

NO_SLOT = -1
SEPARATORS = (",", ":")  # llama.vim drops a reply that has a space after "content":


@dataclass(frozen=True, slots=True)
class Setup:
    """What a reply repeats of its request, as the model took it."""

    settings: Json
    prompts: Sequence[str]  # empty if response_fields leaves them out
    context_size: int
    warnings: Sequence[str]


@dataclass(slots=True)
class _Choice:
    started: Started
    began: float = field(default_factory=time.perf_counter)
    texts: list[str] = field(default_factory=list)
    tokens: Items = field(default_factory=Items)
    probabilities: Items = field(default_factory=Items)


class Reply:
    setup: Setup  # given before the first event

    def __init__(self, body: Body) -> None:
        self._body = body
        self._choices: dict[int, _Choice] = {}

    async def respond(self, events: Events) -> Response:
        if self._body.stream:
            return Stream(self._lines(events), lambda error: _event(llama_cpp_error(error)))
        results: dict[int, Json] = {}
        async for index, event in events:
            if isinstance(event, Started):
                self._choices[index] = _Choice(event)
            elif isinstance(event, Delta):
                choice = self._choices[index]
                choice.texts.append(event.text)
                choice.tokens.extend(self._ids(event))
                choice.probabilities.extend(self._probabilities(event))
            elif isinstance(event, Finished):
                choice = self._choices[index]
                content: Json = {"content": "".join(choice.texts), "tokens": choice.tokens}
                content |= {"completion_probabilities": choice.probabilities} if self._body.n_probs else {}
                results[index] = self._final(index, event, content)
        ordered = [results[index] for index in sorted(results)]
        return pieces_response(ordered if len(ordered) > 1 else ordered[0], SEPARATORS[1])

    async def _lines(self, events: Events) -> AsyncGenerator[str, None]:
        async for index, event in events:
            if isinstance(event, Started):
                self._choices[index] = _Choice(event)
            elif isinstance(event, Progress):
                yield _event(self._part(index, Delta("")) | self._progress(index, event))
            elif isinstance(event, Delta):
                self._choices[index].texts.append(event.text)
                yield _event(self._part(index, event))
            else:
                yield _event(self._final(index, event, {"content": "", "tokens": []}))

    def _part(self, index: int, delta: Delta) -> Json:
        choice, probabilities = self._choices[index], self._probabilities(delta)
        return {
            "index": index,
            "content": delta.text,
            "tokens": self._ids(delta),
            "stop": False,
            "id_slot": NO_SLOT,
            "tokens_predicted": len(choice.texts),
            "tokens_evaluated": choice.started.prompt_tokens,
            **({"completion_probabilities": probabilities} if probabilities else {}),
        }

    def _progress(self, index: int, progress: Progress) -> Json:
        return {
            "prompt_progress": {
                "total": progress.prompt_tokens,
                "cache": progress.reused_tokens,
                "processed": progress.done_tokens,
                "time_ms": round(1000 * (time.perf_counter() - self._choices[index].began)),
            }
        }

    def _final(self, index: int, finished: Finished, content: Json) -> Json:
        choice, setup, timings = self._choices[index], self.setup, finished.timings
        started = choice.started
        all_tokens = started.prompt_tokens + timings.predicted_n
        is_full = finished.reason == "length" and all_tokens >= setup.context_size
        result = {
            "index": index,
            **content,
            "id_slot": NO_SLOT,
            "stop": True,
            "model": started.model,
            "tokens_predicted": timings.predicted_n,
            "tokens_evaluated": started.prompt_tokens,
            "generation_settings": setup.settings,
            "prompt": setup.prompts[index // self._body.n_cmpl] if setup.prompts else "",
            "has_new_line": any("\n" in text for text in choice.texts),
            "truncated": is_full or started.dropped_tokens > 0,
            "stop_type": _stop_type(finished),
            "stopping_word": finished.stop_string or "",
            "tokens_cached": all_tokens - bool(timings.predicted_n),  # the last that is made is never read
            "timings": _timings(timings),
        }
        if self._body.response_fields:
            result = _only(result, self._body.response_fields)
        warnings = [*setup.warnings, *started.notes]
        return result | {"warnings": warnings} if warnings else result

    def _ids(self, delta: Delta) -> list[int]:
        return [token.id for token in delta.tokens] if self._body.return_tokens or self._body.stream else []

    def _probabilities(self, delta: Delta) -> list[Json]:
        if not self._body.n_probs:
            return []
        name = "prob" if self._body.post_sampling_probs else "logprob"

        def entry(token: ScoredToken) -> Json:
            logprob = finite_logprob(token) or 0.0
            return {
                "id": token.id,
                "token": token.piece.decode(errors="ignore"),
                "bytes": list(token.piece),
                name: math.exp(logprob) if name == "prob" else logprob,
            }

        return [
            entry(token) | {f"top_{name}s": list(map(entry, token.alternatives))} for token in delta.tokens
        ]


def _event(body: Json) -> str:
    return f"data: {json.dumps(body, separators=SEPARATORS)}\n\n"


def _stop_type(finished: Finished) -> str:
    if finished.stop_string is not None:
        return "word"
    return {"length": "limit", "cancelled": "none"}.get(finished.reason, "eos")


def _timings(timings: Timings) -> Json:
    def phase(name: str, tokens: int, milliseconds: float, per_second: float) -> Json:
        per_token = 1000 / per_second if per_second else 0.0
        values = {"n": tokens, "ms": milliseconds, "per_token_ms": per_token, "per_second": per_second}
        return {f"{name}_{key}": value for key, value in values.items()}

    return {
        "cache_n": timings.cache_n,
        **phase("prompt", timings.prompt_n, timings.prompt_ms, timings.prompt_per_second),
        **phase("predicted", timings.predicted_n, timings.predicted_ms, timings.predicted_per_second),
    }


def _only(result: Json, paths: Sequence[str]) -> Json:
    """The values at paths such as timings/prompt_n, each under its whole path. Unknown ones are left out."""
    chosen = {}
    for path in paths:
        value: Any = result
        for key in path.split("/", 3):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen
