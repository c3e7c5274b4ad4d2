"""Translates a Responses body and its items into a request."""

from collections.abc import Mapping, Sequence

from halfbyte.modules.api.history import History, unseal
from halfbyte.modules.api.openai.responses.bodies import InputItem, InputPart, ResponseBody
from halfbyte.modules.api.openai.responses.tools import Toolbox
from halfbyte.modules.engine.request import Chat, Request


class Conversation:
    def __init__(self, body: ResponseBody, items: Sequence[InputItem]) -> None:
        """`items` is the whole history, with what the body only refers to."""
        self._body = body
        self.toolbox = Toolbox([*body.tools, *(tool for item in items for tool in item.tools)])
        self.history = History("input")
        if body.instructions:
            self.history.begin("system")
            self.history.say(body.instructions)
        for item in items:
            self._read_item(item)

    def request(self, preset: Mapping[str, float] | None) -> Request:
        body, options = self._body, self._body.options()
        tools, choice = self.toolbox.offer(body.tool_choice, body.parallel_tool_calls)
        effort = body.reasoning.effort
        chat = Chat(
            self.history.messages(),
            drop_old_turns=body.truncation == "auto" or body.truncation_length is not None,
            tools=tools,
            tool_choice=choice,
            enable_thinking=None if effort is None else effort != "none",
            reasoning_effort=None if effort == "none" else effort,
        )
        return body.to_request(chat, preset, **options)

    def ignored(self) -> list[str]:
        return self._body.ignored() + list(dict.fromkeys(self.toolbox.ignored)) + self.history.left_out

    def _read_item(self, item: InputItem) -> None:
        history = self.history
        match item.type:
            case "message":
                history.begin("system" if item.role == "developer" else item.role)
                self._read_parts(item.content)
            case "reasoning":
                if thought := _text(item.content) or unseal(item.encrypted_content) or _text(item.summary):
                    history.begin("assistant")
                    history.think(thought)
            case "function_call" | "custom_tool_call":
                history.begin("assistant")
                history.call(self.toolbox.past_call(item))
            case "function_call_output" | "custom_tool_call_output":
                name = self.toolbox.name_of(item.namespace, item.name) if item.name else None
                history.begin("tool", item.call_id or None, name)
                self._read_parts(item.output)
            case "additional_tools" | "tool_search_output":
                pass  # the toolbox has them
            case _:
                history.leave_out(f"input.{item.type}")

    def _read_parts(self, parts: str | list[InputPart]) -> None:
        for part in [InputPart(type="input_text", text=parts)] if isinstance(parts, str) else parts:
            if part.type == "input_image":
                self.history.show(part.image_url)
            elif part.text is None and part.refusal is None:
                self.history.attach(part.type.removeprefix("input_")[:32])
            else:
                self.history.say(part.text or part.refusal or "")


def _text(parts: str | list[InputPart]) -> str:
    return parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
