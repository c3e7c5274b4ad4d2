"""The request bodies of OpenAI's Responses."""

import json
from typing import ClassVar, Literal

from pydantic import ConfigDict, Field

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.api.open_bodies import MAX_TOOLS, OpenBody, Part, ToolName
from halfbyte.modules.api.openai.bodies import MAX_LOGPROBS
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Grammar


class InputFormat(Part):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class ResponseTool(Part):
    model_config = ConfigDict(extra="allow")  # a response repeats its tools
    NEEDS: ClassVar[dict[str, tuple[str, ...]]] = {
        "function": ("name",),
        "custom": ("name",),
        "namespace": ("name", "tools"),
    }

    type: str = "function"
    name: ToolName = ""
    description: str = ""
    parameters: Json | None = None
    format: InputFormat = InputFormat()
    tools: "ListOf[ResponseTool]" = Field(default_factory=list)

    @classmethod
    def usual_type(cls, fields: Json) -> str:
        return "function"


class NamedChoice(Part):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "ListOf[NamedChoice]" = Field(default_factory=list)


class InputPart(Part):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str = Field(default="", description="A data: URL")


class InputItem(Part):
    NEEDS: ClassVar[dict[str, tuple[str, ...]]] = {
        "message": ("role",),
        "item_reference": ("id",),
        "reasoning": (),
        "function_call": ("name",),
        "function_call_output": (),
        "custom_tool_call": ("name",),
        "custom_tool_call_output": (),
        "additional_tools": (),
        "tool_search_output": (),
    }

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | ListOf[InputPart] = ""
    summary: ListOf[InputPart] = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = "{}"
    input: str = ""
    output: str | ListOf[InputPart] = ""
    tools: ListOf[ResponseTool] = Field(default_factory=list)

    @classmethod
    def usual_type(cls, fields: Json) -> str:
        return "item_reference" if fields.keys() == {"id"} else "message"


class TextFormat(Part):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")


class TextOptions(Part):
    format: TextFormat = TextFormat(type="text")
    verbosity: str = "medium"


class ReasoningOptions(Part):
    effort: str | None = Field(default=None, max_length=32, description='"none" turns thinking off')
    summary: str | None = Field(
        default=None, max_length=32, description="The whole thought comes as the summary"
    )
    mode: str = "standard"


class ResponseBody(OpenBody):
    NO_EFFECT: ClassVar[frozenset[str]] = frozenset(
        {"client_metadata", "safety_identifier", "service_tier", "stream_options", "user"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )

    input: str | ListOf[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(default=None, ge=0)
    tools: ListOf[ResponseTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: ListOf[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Json = Field(default_factory=dict)

    def items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def options(self) -> Json:
        """The Request's fields that only this route sets."""
        # An answer without what these hold would be to another question.
        for name in ("conversation", "prompt"):
            if (self.model_extra or {}).get(name):
                way_out = "send its messages in input, or use previous_response_id"
                raise RequestError(f"{name} refers to what only OpenAI's servers keep; {way_out}", name)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        return {"max_tokens": limit, "logprobs": self.top_logprobs if scored else None}

    def ignored(self) -> list[str]:
        asked = {
            "reasoning.mode": self.reasoning.mode != "standard",
            "text.verbosity": self.text.verbosity != "medium",
        }
        return super().ignored() + [name for name, is_set in asked.items() if is_set]

    def _constraints(self) -> list[Grammar]:
        others, wanted = super()._constraints(), self.text.format
        if wanted.type == "text":
            return others
        if wanted.type == "json_schema" and wanted.definition is None:
            raise RequestError("text.format has no schema; add it", "text.format")
        schema = json.dumps(wanted.definition or {"type": "object"})
        return [Grammar("json_schema", schema, "text.format"), *others]
