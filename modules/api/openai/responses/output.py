"""A response's output items, and the events that build them."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.history import seal
from halfbyte.modules.api.logprobs import finite_logprob, token_text
from halfbyte.modules.engine.events import Delta, ScoredToken

# A call's type: the prefix of its id, the field that is streamed, and the name of that field's events.
CALLS = {
    "function_call": ("fc", "arguments", "function_call_arguments"),
    "custom_tool_call": ("ctc", "input", "custom_tool_call_input"),
}


@dataclass(frozen=True, slots=True)
class TextForm:
    """Where a kind of text lies in its item, and the names of its events."""

    item_type: str
    field: str
    part_type: str
    part_events: str
    text_events: str


ANSWER = TextForm("message", "content", "output_text", "content_part", "output_text")
THOUGHT = TextForm("reasoning", "content", "reasoning_text", "content_part", "reasoning_text")
SUMMARY = TextForm("reasoning", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


class Output:
    def __init__(self, summarizes: bool, seals: bool) -> None:
        """A thought is given as a summary, and also as `encrypted_content`, to a client that asks."""
        self.items: list[Json] = []  # those that are finished
        self._thought_form, self._seals = SUMMARY if summarizes else THOUGHT, seals
        self._form: TextForm | None = None  # that of the next item, if it has begun
        self._id = ""
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._unsent: list[Json] = []  # those of tokens that have made no text yet

    def add(self, delta: Delta) -> Iterator[Json]:
        self._unsent += map(_logprob, delta.tokens)
        if delta.reasoning:
            yield from self._write(self._thought_form, delta.reasoning)
        if delta.text:
            yield from self._write(ANSWER, delta.text)
        elif delta.reasoning:
            self._unsent = []

    def finish(self, calls: Sequence[Json], status: str) -> Iterator[Json]:
        """`status` is the last item's."""
        if not (self._form or calls):  # clients expect at least one item
            yield from self._begin(ANSWER)
        yield from self._close("completed" if calls else status)
        for call in calls:
            prefix, field, events = CALLS[call["type"]]
            self._id = f"{prefix}_{uuid.uuid4().hex}"
            yield self._item_event("added", {"id": self._id, **call, field: "", "status": "in_progress"})
            yield self._event(f"{events}.delta", delta=call[field])
            yield self._event(f"{events}.done", name=call["name"], **{field: call[field]})
            yield self._done({"id": self._id, **call, "status": status if call is calls[-1] else "completed"})

    def _write(self, form: TextForm, text: str) -> Iterator[Json]:
        if form != self._form:
            yield from self._begin(form)
        self._pieces.append(text)
        scores: Json = {}
        if form == ANSWER:
            scores["logprobs"], self._unsent = self._unsent, []
            self._logprobs += scores["logprobs"]
        yield self._part_event(form, f"{form.text_events}.delta", delta=text, **scores)

    def _begin(self, form: TextForm) -> Iterator[Json]:
        yield from self._close("completed")
        self._form, self._id = form, f"{'msg' if form == ANSWER else 'rs'}_{uuid.uuid4().hex}"
        yield self._item_event("added", self._item(form, [], "in_progress"))
        yield self._part_event(form, f"{form.part_events}.added", part=_part(form, "", []))

    def _close(self, status: str) -> Iterator[Json]:
        form, text, logprobs = self._form, "".join(self._pieces), self._logprobs
        self._form, self._pieces, self._logprobs = None, [], []
        if form is None:
            return
        part, scores = _part(form, text, logprobs), {"logprobs": logprobs} if form == ANSWER else {}
        yield self._part_event(form, f"{form.text_events}.done", text=text, **scores)
        yield self._part_event(form, f"{form.part_events}.done", part=part)
        sealed = {"encrypted_content": seal(text)} if self._seals and form != ANSWER else {}
        yield self._done(self._item(form, [part], status) | sealed)

    def _item(self, form: TextForm, parts: list[Json], status: str) -> Json:
        own: Json = {"role": "assistant"} if form == ANSWER else {"summary": []}
        return {"id": self._id, "type": form.item_type, "status": status, **own, form.field: parts}

    def _done(self, item: Json) -> Json:
        event = self._item_event("done", item)
        self.items.append(item)
        return event

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": len(self.items), "item": item}

    def _part_event(self, form: TextForm, kind: str, **fields: object) -> Json:
        return self._event(kind, **{f"{form.field}_index": 0}, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": len(self.items), **fields}


def _part(form: TextForm, text: str, logprobs: list[Json]) -> Json:
    own = {"annotations": [], "logprobs": logprobs} if form == ANSWER else {}
    return {"type": form.part_type, "text": text, **own}


def _logprob(token: ScoredToken) -> Json:
    first, *others = (
        {"token": token_text(each), "logprob": finite_logprob(each), "bytes": list(each.piece)}
        for each in (token, *token.alternatives)
    )
    return first | {"top_logprobs": others}
