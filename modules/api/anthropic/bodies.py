"""The request bodies of Anthropic's Messages."""

import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.api.open_bodies import MAX_TOOLS, OpenBody, Part, ToolName
from halfbyte.modules.engine.request import LARGE, Grammar


class Tool(Part):
    """One with no `input_schema` is built into Anthropic's models or run by its servers."""

    type: str = "custom"
    name: ToolName = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: list[Any] = Field(default_factory=list)
    defer_loading: bool = Field(False, description="It is offered once the conversation refers to it")


class ChangedTool(Part):
    type: str
    name: str = ""
    definition: Tool | None = None


class Source(Part):
    type: str
    data: str = ""
    content: "str | ListOf[Block]" = ""


class Block(Part):
    NEEDS: ClassVar[dict[str, tuple[str, ...]]] = {
        "text": ("text",),
        "thinking": (),
        "tool_use": ("name",),
        "tool_result": (),
        "document": ("source",),
        "image": ("source",),
        "search_result": (),
        "compaction": (),
        "tool_reference": ("tool_name",),
        "tool_addition": ("tool",),
        "tool_removal": ("tool",),
    }

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: "str | ListOf[Block]" = ""
    is_error: bool = False
    source: str | Source = ""
    title: str = ""
    context: str = ""
    citations: Any = None
    tool_name: str = ""
    tool: ChangedTool | None = None


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[Block] = ""
    clear_at: str = Field("never", description="With next_user_message, a later user's turn hides it")


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: str = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0, le=LARGE)
    display: str = "summarized"


class OutputFormat(Part):
    type: Literal["json_schema"] = "json_schema"
    definition: Json = Field(alias="schema")


class OutputConfig(Part):
    format: OutputFormat | None = None
    effort: str | None = Field(default=None, max_length=32, description="Of thinking, if that is on")
    task_budget: Any = None


class ContextEdit(Part):
    type: str
    keep: Any = None


class ContextManagement(Part):
    edits: ListOf[ContextEdit] = Field(default_factory=list)


class MessagesBody(OpenBody):
    NO_EFFECT: ClassVar[frozenset[str]] = frozenset(
        {"cache_control", "metadata", "service_tier", "speed", "inference_geo"}
    )

    messages: ListOf[Turn]
    system: str | ListOf[Block] = ""
    stop_sequences: ListOf[str] = Field(default_factory=list)
    tools: ListOf[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        default=None, description="The older place of output_config.format"
    )
    context_management: ContextManagement = ContextManagement()

    def ignored(self) -> list[str]:
        edits = [f"context_management.{e.type}" for e in self.context_management.edits if e.keep != "all"]
        return (
            super().ignored() + edits + ["output_config.task_budget"] * bool(self.output_config.task_budget)
        )

    def _constraints(self) -> list[Grammar]:
        others, wanted = super()._constraints(), self.output_config.format or self.output_format
        if wanted is None:
            return others
        return [Grammar("json_schema", json.dumps(wanted.definition), "output_config.format"), *others]
