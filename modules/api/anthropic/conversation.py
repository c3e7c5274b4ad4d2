"""Translates a Messages body into a request."""

import json
import re
from collections.abc import Mapping, Sequence

from halfbyte.modules.api.anthropic.bodies import Block, MessagesBody, Source, Tool, Turn
from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.history import History, unseal
from halfbyte.modules.api.open_bodies import MAX_TOOLS, function_tool
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Chat, Request, ToolCall, ToolChoice

# Claude Code begins its system text with this. It changes between requests, so no prefix would be reused.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*\s*")
THINKS = {"enabled": True, "disabled": False}  # the other types leave it to the model


class Conversation:
    """A body's turns, read in order, and the tools that are on offer after the last."""

    def __init__(self, body: MessagesBody) -> None:
        self._body = body
        self._history = History("messages")
        self._declared = {tool.name: tool for tool in body.tools}
        # Nothing here can run Anthropic's own search for tools, so what it would find is offered at once.
        searches = any(tool.type.startswith("tool_search") for tool in body.tools)
        self._offered = {tool.name: tool for tool in body.tools if searches or not tool.defer_loading}
        self._read_system(_blocks(body.system))
        users = [index for index, turn in enumerate(body.messages) if turn.role == "user"]
        for index, turn in enumerate(body.messages):
            if not (turn.clear_at == "next_user_message" and users and index < users[-1]):
                self._read_turn(turn)

    def request(self, preset: Mapping[str, float] | None) -> Request:
        body, messages = self._body, self._history.messages()
        choice, thinks = body.tool_choice, THINKS.get(body.thinking.type)
        chat = Chat(
            messages,
            drop_old_turns=body.truncation_length is not None,
            continue_last=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            tools=() if choice.type == "none" else self._tools(),
            tool_choice=ToolChoice(
                choice.type in ("any", "tool"),
                choice.name if choice.type == "tool" else None,
                not choice.disable_parallel_tool_use,
            ),
            enable_thinking=thinks,
            reasoning_effort=None if thinks is False else body.output_config.effort,
            reasoning_budget=body.thinking.budget_tokens,
        )
        stop = {"stop": tuple(filter(None, body.stop_sequences))} if body.stop_sequences else {}
        return body.to_request(chat, preset, **stop)

    def refuse_new_attachment(self) -> None:
        self._history.refuse_new_attachment()

    def ignored(self) -> list[str]:
        tools = [f"tools.{t.name or t.type}" for t in self._offered.values() if not _is_usable(t)]
        return self._body.ignored() + tools + self._history.left_out

    def _tools(self) -> tuple[Json, ...]:
        self._offer(self._body.tool_choice.name)
        if len(self._offered) > MAX_TOOLS:
            raise RequestError(f"The conversation has over {MAX_TOOLS} tools; offer fewer", "tools")
        return tuple(
            function_tool(
                tool.name, [tool.description, *map(_example, tool.input_examples)], tool.input_schema
            )
            for tool in self._offered.values()
            if _is_usable(tool)
        )

    def _offer(self, name: str) -> None:
        if name and name in self._declared:
            self._offered[name] = self._declared[name]

    def _read_system(self, blocks: Sequence[Block]) -> None:
        blocks = [each.model_copy(update={"text": BILLING_LINE.sub("", each.text)}) for each in blocks]
        for block in blocks:
            self._change_tools(block)
        if shown := [each for each in blocks if not each.tool and (each.text or each.type != "text")]:
            self._history.begin("system")
            self._read(shown)

    def _read_turn(self, turn: Turn) -> None:
        blocks = _blocks(turn.content)
        if turn.role == "system":
            return self._read_system(blocks)
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            self._history.begin("tool", result.tool_use_id)
            self._history.say("Error:" * result.is_error)
            self._read(_blocks(result.content))
        if (rest := [block for block in blocks if block.type != "tool_result"]) or not results:
            self._history.begin(turn.role)
            self._read(rest, by_assistant=turn.role == "assistant")

    def _read(self, blocks: Sequence[Block], by_assistant: bool = False) -> None:
        history = self._history
        for block in blocks:
            match block.type:
                case "text":
                    history.say(block.text)
                case "thinking" if by_assistant:
                    history.think(block.thinking or unseal(block.signature))
                case "tool_use" if by_assistant:
                    history.call(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
                case "tool_reference":
                    self._offer(block.tool_name)
                    history.say(f"The tool {block.tool_name} can now be called.")
                case "document" | "search_result" | "compaction":
                    self._read_document(block)
                case "image":
                    history.show(block.source.data if isinstance(block.source, Source) else "")
                case "redacted_thinking":
                    pass
                case _:
                    history.leave_out(f"{block.type} content")

    def _read_document(self, block: Block) -> None:
        source = block.source
        if isinstance(source, Source) and source.type not in ("text", "content"):
            return self._history.attach("document")
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            self._history.leave_out("citations")
        for text in (block.title, block.context, source.data if isinstance(source, Source) else source):
            self._history.say(text)
        self._read(_blocks(source.content if isinstance(source, Source) else block.content))

    def _change_tools(self, block: Block) -> None:
        if block.tool is None:
            return
        if block.tool.type not in ("tool_reference", "tool_definition"):
            self._history.leave_out(block.tool.type)
        elif block.type == "tool_removal":
            self._offered.pop(block.tool.name, None)
        elif tool := block.tool.definition:
            self._declared[tool.name] = self._offered[tool.name] = tool
        else:
            self._offer(block.tool.name)


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content


def _is_usable(tool: Tool) -> bool:
    return bool(tool.name) and tool.input_schema is not None


def _example(arguments: object) -> str:
    return f"Example: {json.dumps(arguments, ensure_ascii=False)}"
