"""How much of its prompt each turn of an agent's conversation reuses, in each protocol. It times nothing.

Each reply goes back into the history as the server gave it. A call gets a result, and an answer a new task.
"""

import argparse
import inspect
import textwrap
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from benchmarks.programs import CHECKOUT, SMOL_135M
from benchmarks.serving import server
from halfbyte.loaders.sources.locate import find_model

TURNS, RULES_CHARACTERS, RESULT_CHARACTERS, REPLY_TOKENS = 20, 16_000, 120, 48
REMINDER_TURNS = 6  # agents add a system message now and then
FILES = ["main.py", "tests.py"]
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"enum": FILES}},
    "required": ["path"],
    "additionalProperties": False,
}
TOOL = {"name": "read_file", "description": "Shows the next lines of a file"}

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Turn:
    prompt_tokens: int
    reused_tokens: int
    call_ids: list[str]


class Session(ABC):
    """A client's side of one conversation. A call is required wherever the protocol can say so."""

    def __init__(self, http: httpx.Client, rules: str) -> None:
        self.http, self.rules = http, rules
        self.history: list[Json] = []

    @abstractmethod
    def ask(self) -> Turn: ...

    @abstractmethod
    def answer(self, call_id: str, result: str) -> None: ...

    def say(self, role: str, text: str) -> None:
        self.history.append({"role": role, "content": text})

    def post(self, path: str, **body: object) -> Json:
        response = self.http.post(self.http.base_url.copy_with(path=path), json={"model": "any", **body})
        if response.is_error:
            raise SystemExit(f"{path} failed: {response.text}")
        return response.json()


class ChatCompletions(Session):
    def ask(self) -> Turn:
        reply = self.post(
            "/v1/chat/completions",
            messages=[{"role": "system", "content": self.rules}, *self.history],
            tools=[{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}],
            tool_choice="required",
            parallel_tool_calls=False,
            max_tokens=REPLY_TOKENS,
            temperature=0,
        )
        self.history.append(message := reply["choices"][0]["message"])
        calls = [call["id"] for call in message.get("tool_calls") or ()]
        return Turn(reply["usage"]["prompt_tokens"], reply["timings"]["cache_n"], calls)

    def answer(self, call_id: str, result: str) -> None:
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Responses(Session):
    def ask(self) -> Turn:
        reply = self.post(
            "/v1/responses",
            instructions=self.rules,
            tools=[{"type": "function", **TOOL, "parameters": PARAMETERS}],
            tool_choice="required",
            parallel_tool_calls=False,
            max_output_tokens=REPLY_TOKENS,
            temperature=0,
            **self.state(),
        )
        self.remember(reply)
        usage, calls = reply["usage"], [item["call_id"] for item in reply["output"] if "call_id" in item]
        return Turn(usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], calls)

    def state(self) -> Json:
        return {"input": self.history, "store": False}

    def remember(self, reply: Json) -> None:
        self.history += reply["output"]

    def answer(self, call_id: str, result: str) -> None:
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})


class StoredResponses(Responses):
    previous: str | None = None

    def state(self) -> Json:
        return {"input": self.history, "previous_response_id": self.previous}

    def remember(self, reply: Json) -> None:
        self.history, self.previous = [], reply["id"]


class Anthropic(Session):
    def ask(self) -> Turn:
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={uuid.uuid4().hex[:5]};"
        reply = self.post(
            "/v1/messages",
            system=[{"type": "text", "text": text} for text in (billing, self.rules)],
            messages=self.history,
            tools=[TOOL | {"input_schema": PARAMETERS}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
            thinking={"type": "adaptive", "display": "omitted"},
            max_tokens=REPLY_TOKENS,
            temperature=0,
        )
        self.history.append({"role": "assistant", "content": reply["content"]})
        computed, reused = reply["usage"]["input_tokens"], reply["usage"]["cache_read_input_tokens"]
        return Turn(computed + reused, reused, [block["id"] for block in reply["content"] if "id" in block])

    def answer(self, call_id: str, result: str) -> None:
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        self.history.append({"role": "user", "content": [block]})


class Ollama(Session):
    def ask(self) -> Turn:
        reply = self.post(
            "/api/chat",
            messages=[{"role": "system", "content": self.rules}, *self.history],
            tools=[{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}],
            options={"num_predict": REPLY_TOKENS, "temperature": 0},
            stream=False,
        )
        self.history.append(message := reply["message"])
        names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        return Turn(reply["prompt_eval_count"], reply["prompt_eval_cached_count"], names)

    def answer(self, call_id: str, result: str) -> None:
        self.history.append({"role": "tool", "tool_name": call_id, "content": result})


PROTOCOLS: dict[str, type[Session]] = {
    "Chat Completions": ChatCompletions,
    "Responses": Responses,
    "Responses, stored": StoredResponses,
    "Anthropic": Anthropic,
    "Ollama": Ollama,
}


def converse(http: httpx.Client, protocol: str) -> list[Turn]:
    """Its rules begin with the protocol's name, so that it reuses nothing of another's conversation."""
    style, code = inspect.getsource(textwrap)[:RULES_CHARACTERS], inspect.getsource(uuid)
    session = PROTOCOLS[protocol](http, f"{protocol}. You are a coding agent. Write in this style:\n{style}")
    turns: list[Turn] = []
    session.say("user", f"Read {FILES[0]} and find the bug.")
    for number in range(1, TURNS + 1):
        turns.append(session.ask())
        lines = code[number * RESULT_CHARACTERS :][:RESULT_CHARACTERS]
        for call_id in turns[-1].call_ids:
            session.answer(call_id, lines)
        if not turns[-1].call_ids:
            session.say("user", f"Now see {FILES[1]}:\n{lines}")
        if number % REMINDER_TURNS == 0:
            session.say("system", f"You have used {number} turns.")
    return turns


def least_reuse(turns: list[Turn]) -> float:
    return min(turn.reused_tokens / turn.prompt_tokens for turn in turns[1:])


def most_recomputed(turns: list[Turn]) -> int:
    """Tokens of one turn's prompt that the next computed again. This does not depend on the sizes above."""
    return max(0, *(old.prompt_tokens - new.reused_tokens for old, new in pairwise(turns)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--model-dir", type=Path, default=CHECKOUT / "models")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print("| Protocol | Prompt, tokens | Turns with a call | Least reuse | Most old tokens computed again |")
    print("|---|---|---|---|---|")
    with server(find_model(args.model, args.model_dir), args.threads, "--nowebui") as (http, _):
        for protocol in PROTOCOLS:
            turns = converse(http, protocol)
            sizes = f"{turns[0].prompt_tokens:,} to {turns[-1].prompt_tokens:,}"
            calls = sum(bool(turn.call_ids) for turn in turns)
            row = f"{protocol} | {sizes} | {calls} | {least_reuse(turns):.1%} | {most_recomputed(turns)}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
