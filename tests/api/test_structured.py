"""JSON and tools. The model is random, so whatever structure a reply has comes from the server."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.serving.replies import LLAMA, REPLIES

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "seed": 1}


class Place(BaseModel):
    city: str = Field(max_length=5)


class Forecast(BaseModel):
    place: Place
    unit: Literal["C", "°F"]
    days: int = Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Forecast), {"type": "function", "function": {"name": "now"}}]


def both_ways(client, **request):
    """The whole choice, once its stream is shown to say the same."""
    whole = client.chat.completions.create(**ASK, **request).choices[0]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ASK, **request, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == (whole.message.content or "")
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [call.index for call in streamed] == list(range(len(streamed)))
    assert calls_of(streamed) == calls_of(whole.message.tool_calls)
    assert chunks[-1].finish_reason == whole.finish_reason
    return whole


def calls_of(calls):
    return [(call.function.name, call.function.arguments) for call in calls or ()]


def test_a_schema_gives_what_the_client_can_parse(client):
    reply = client.chat.completions.parse(**ASK, n=4, response_format=Forecast)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Forecast] * 4


def test_json_mode_gives_an_object(client, server):
    closers = [
        server.http.post("/v1/internal/encode", json={"text": text}).json()["tokens"][-1] for text in '"}'
    ]
    bias = dict(zip(closers, (6, 3), strict=True))  # or a random model would go on for long
    reply = client.chat.completions.create(
        **ASK, n=4, response_format={"type": "json_object"}, logit_bias=bias
    )
    assert [type(json.loads(choice.message.content)) for choice in reply.choices] == [dict] * 4


def test_a_named_call_follows_its_schema_and_its_result_can_be_sent_back(client):
    choice = both_ways(
        client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Forecast"}}
    )
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "Forecast",
    )
    Forecast.model_validate_json(call.function.arguments)
    messages = [
        *ASK["messages"],
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    assert client.chat.completions.create(**ASK | {"messages": messages}, tools=TOOLS, max_tokens=1).choices


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(client):
    choice = both_ways(client, tools=TOOLS[:1], tool_choice="required", stop=', "unit"')
    assert choice.finish_reason == "stop"
    assert list(json.loads(choice.message.tool_calls[0].function.arguments + "}")) == ["place"]


@pytest.mark.slow
def test_a_required_call_is_to_any_of_the_tools(client):
    reply = client.chat.completions.create(**ASK, n=8, tools=TOOLS, tool_choice="required")
    calls = dict(call for choice in reply.choices for call in calls_of(choice.message.tool_calls))
    assert calls["now"] == "{}" and Forecast.model_validate_json(calls["Forecast"])


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "absent"}}])
def test_a_call_cannot_be_forced_to_no_tool(client, choice):
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        client.chat.completions.create(**ASK, tool_choice=choice)


@pytest.mark.parametrize(("text", "content", "calls"), [REPLIES[1], REPLIES[3], REPLIES[6]])
@pytest.mark.slow
def test_automatic_calls_are_parsed(client, text, content, calls):
    choice = both_ways(client, tools=TOOLS[1:], extra_body={"grammar": f"start: {json.dumps(text)}"})
    assert (choice.message.content or "", calls_of(choice.message.tool_calls)) == (content, calls)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_with_tool_choice_none_a_call_is_text(client):
    settings = {
        "tools": TOOLS,
        "tool_choice": "none",
        "extra_body": {"grammar": f"start: {json.dumps(LLAMA)}"},
    }
    assert client.chat.completions.create(**ASK, **settings).choices[0].message.content == LLAMA
