"""Anthropic's Messages, through its SDK and LangChain. The model is random, so a grammar scripts it."""

import json
import re
from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message as SdkMessage
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_anthropic import ChatAnthropic

from halfbyte.modules.api import streaming
from halfbyte.modules.api.anthropic.bodies import MessagesBody
from halfbyte.modules.api.anthropic.conversation import Conversation
from halfbyte.modules.api.anthropic.replies import MOST_PINGS, MessageReply
from halfbyte.modules.engine.errors import EngineUnavailable
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.prompt.blind import without_pictures
from halfbyte.modules.engine.request import Message, ToolCall
from tests.api.conftest import API_KEY, CONTEXT
from tests.api.replay import PAUSE, STARTED, Forecast, finished, replaying, saying, spelled_call
from tests.photos import in_base64, saved

HI = {"role": "user", "content": "Hi"}
ASK = {"model": "claude-any", "messages": [HI], "max_tokens": 200}
GREEDY = {"extra_body": {"temperature": 0}, "max_tokens": 12}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "High water", "input_schema": SCHEMA}
CALL = spelled_call("tide", port="Cork")
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Cork"}}
PICTURE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": in_base64(saved())},
}


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


def text(words):
    return {"type": "text", "text": words}


def turns(*contents):
    """The user's and the assistant's, in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(contents)]


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}


def both_ways(client, **request):
    """The whole message, once its stream is shown to say the same."""
    whole = client.messages.create(**ASK | request)
    SdkMessage.model_validate(whole.to_dict())
    with client.messages.stream(**ASK | request) as stream:
        streamed = stream.get_final_message()

    def gist(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        usage = (
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
            message.usage.output_tokens,
        )
        return blocks, message.stop_reason, message.stop_sequence, usage, message.to_dict().get("warnings")

    assert gist(streamed) == gist(whole)
    return whole


def chat_of(**body):
    return Conversation(MessagesBody.model_validate(ASK | body)).request(None).prompt


def replayed(*script):
    async def respond(content, events):
        body = MessagesBody.model_validate_json(content)
        return await MessageReply(body, Conversation(body).request(None), []).respond(events)

    return anthropic.Anthropic(
        base_url="http://127.0.0.1", api_key="k", http_client=replaying(respond, script)
    )


def test_a_history_with_tools_gets_the_answer_of_chat_completions(claude, client):
    request = {
        "system": [text("Be brief."), text("Be kind.") | {"cache_control": {"type": "ephemeral"}}],
        "messages": turns("Hi", [text("Looking."), USE], [result([text("Noon")]), text("And?")]),
        "tools": [TIDE],
    }
    call = {"id": "a", "function": {"name": "tide", "arguments": '{"port": "Cork"}'}}
    chat = client.chat.completions.create(
        model="tiny",
        messages=[
            {"role": "system", "content": "Be brief.\nBe kind."},
            HI,
            {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "Noon"},
            {"role": "user", "content": "And?"},
        ],
        tools=[{"function": {"name": "tide", "description": "High water", "parameters": SCHEMA}}],
        **GREEDY,
    )
    message = both_ways(claude, **request, **GREEDY)
    assert (message.model, message.content[0].text) == ("tiny", chat.choices[0].message.content)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
    counted = claude.beta.messages.count_tokens(model="any", **request).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert counted == chat.usage.prompt_tokens and message.usage.input_tokens <= 32


def test_a_stop_sequence_is_reported(claude):
    message = both_ways(claude, stop_sequences=["never", "two"], **saying("one two three"))
    assert message.content[0].text == "one "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "two")


def test_calls_follow_the_text_and_can_be_limited_to_one(claude):
    message = both_ways(claude, tools=[TIDE], **saying(f"Looking.\n{CALL}\n{CALL}"))
    said, first, second = message.content
    assert (message.stop_reason, said.text.strip()) == ("tool_use", "Looking.")
    assert first.input == second.input == {"port": "Cork"} and first.id != second.id
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert not chat_of(tools=[TIDE], tool_choice=choice).tool_choice.parallel
    assert chat_of(tools=[TIDE], tool_choice={"type": "none"}).tools == ()


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "Forecast"}])
def test_a_forced_call_follows_its_schema(claude, choice):
    tools = [TIDE] * ("name" in choice) + [{"name": "Forecast", "input_schema": Forecast.model_json_schema()}]
    choice = choice | {"disable_parallel_tool_use": True}
    message = claude.messages.create(**ASK, tools=tools, tool_choice=choice, extra_body={"seed": 1})
    assert message.stop_reason == "tool_use" and Forecast.model_validate(message.content[-1].input)


def test_an_output_format_gives_what_the_sdk_can_parse(claude):
    format_ = {"type": "json_schema", "schema": Forecast.model_json_schema()}
    message = both_ways(claude, output_config={"format": format_}, extra_body={"seed": 1})
    assert Forecast.model_validate_json(message.content[0].text)


def test_a_last_assistant_turn_is_continued(claude, client):
    messages = turns("Hi", "The quick")
    continued = {"extra_body": {"temperature": 0, "continue_final_message": True}}
    chat = client.chat.completions.create(model="tiny", messages=messages, **GREEDY | continued)
    assert both_ways(claude, messages=messages, **GREEDY).content[0].text == chat.choices[0].message.content


@pytest.mark.parametrize("joint", [None, "\n", ""])
def test_the_billing_line_is_dropped(joint):
    line = "x-anthropic-billing-header: cc_version=2.1.358.640; cc_entrypoint=cli; cch=1a2b3;"
    system = [text(line), text("Be brief.")] if joint is None else f"{line}{joint}Be brief."
    assert chat_of(system=system).messages[0] == Message("system", "Be brief.")
    assert chat_of(system=line).messages == (Message("user", "Hi"),)


def test_blocks_become_messages_in_their_order():
    paper = {"type": "document", "title": "Tables", "source": {"type": "text", "data": "Noon"}}
    found = {"type": "search_result", "title": "Cork", "source": "atlas", "content": [text("A port")]}
    thoughts = [{"type": "thinking", "thinking": "Hm", "signature": "any"}, {"type": "redacted_thinking"}]
    messages = turns([paper], [*thoughts, USE], [text("Well?"), result([found], is_error=True)])
    messages.insert(1, {"role": "system", "content": "For now", "clear_at": "next_user_message"})
    messages.append({"role": "system", "content": "It is late."})
    assert chat_of(messages=messages).messages == (
        Message("user", "Tables\nNoon"),
        Message("assistant", "", (ToolCall("a", "tide", '{"port": "Cork"}'),), reasoning="Hm"),
        Message("tool", "Error:\nCork\natlas\nA port", tool_call_id="a"),
        Message("user", "Well?"),
        Message("system", "It is late."),
    )


def test_a_deferred_tool_is_offered_once_the_conversation_refers_to_it():
    def offered(*messages, more=()):
        tools = [TIDE, TIDE | {"name": "moon", "defer_loading": True}, *more]
        return [tool["function"]["name"] for tool in chat_of(messages=messages, tools=tools).tools]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    assert offered(HI) == ["tide"]
    reference = {"type": "tool_reference", "tool_name": "moon"}
    assert offered(*turns("Hi", [USE], [result([reference])])) == ["tide", "moon"]
    assert offered(HI, more=[{"type": "tool_search_tool_bm25", "name": "search"}]) == ["tide", "moon"]
    assert offered(
        HI,
        change("tool_addition", type="tool_reference", name="moon"),
        change("tool_addition", type="tool_definition", definition=TIDE | {"name": "sun"}),
        change("tool_removal", type="tool_reference", name="tide"),
    ) == ["moon", "sun"]


def test_what_cannot_be_honoured_is_named_and_the_rest_is_served(claude):
    searched = {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "x"}}
    message = both_ways(
        claude,
        messages=turns("Hi", [searched, text("None")], "So?"),
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        metadata={"user_id": "ann"},
        max_tokens=1,
        extra_body={
            "seed": 1,
            "mcp_servers": [{"name": "far"}],
            "context_management": {"edits": [{"type": "compact"}, {"type": "clear", "keep": "all"}]},
        },
    )
    named = [
        "mcp_servers",
        "context_management.compact",
        "tools.web_search",
        "web_search_tool_result content",
    ]
    assert [warning.split("'")[1] for warning in message.warnings] == named


def test_a_new_picture_is_refused(claude):
    messages = [*turns([PICTURE, text("What is it?")]), {"role": "system", "content": "It is late."}]
    with pytest.raises(anthropic.BadRequestError, match=r"Could not process image.*reads only text"):
        claude.messages.create(**ASK | {"messages": messages}, stream=True)


@pytest.mark.parametrize(
    "messages",
    [
        turns([PICTURE], "A cat.", "Thanks"),
        turns("Hi", [USE], [result([PICTURE])]),
        turns("Hi", [USE], [result("Saved"), PICTURE]),
    ],
)
def test_an_old_picture_or_a_tools_does_not_end_the_session(claude, messages):
    assert (
        "image content" in claude.messages.create(**ASK | {"messages": messages, "max_tokens": 1}).warnings[0]
    )
    assert any(
        "[image left out" in each.content for each in without_pictures(chat_of(messages=messages)).messages
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_worded_as_agents_expect(claude, stream):
    long = {"messages": turns("z" * CONTEXT)}
    tokens = claude.messages.count_tokens(model="tiny", **long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(**ASK | long, stream=stream)
    message = f"prompt is too long: {tokens} tokens > {CONTEXT - 1} maximum"
    assert caught.value.body == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": message},
    }


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": turns([{"type": "text"}])}, "messages.0.content.0: .* needs text"),
        ({"messages": turns("\ud800")}, "surrogate"),
        ({"tools": [TIDE], "tool_choice": {"type": "tool", "name": "moon"}}, "moon"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
    ],
)
def test_a_bad_body_is_refused_by_name(server, fields, named):
    response = server.http.post("/v1/messages", content=json.dumps(ASK | fields))
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(named, response.json()["error"]["message"])


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["api_key", "auth_token"])
def test_a_key_is_taken_in_both_headers(keyed_server, spelling):
    def ask(key):
        with anthropic.Anthropic(base_url=keyed_server.url, max_retries=0, **{spelling: key}) as client:
            return client.messages.create(
                **ASK | {"max_tokens": 32000}, timeout=60, extra_body={"min_tokens": 999}
            )

    assert ask(API_KEY).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.AuthenticationError) as caught:
        ask("wrong")
    assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        (None, (False, None, None)),
        ({"type": "adaptive"}, (None, None, "low")),
        ({"type": "enabled", "budget_tokens": 1024}, (True, 1024, "low")),
    ],
)
def test_thinking_is_switched_and_budgeted(thinking, expected):
    chat = chat_of(thinking=thinking, output_config={"effort": "low"})
    assert (chat.enable_thinking, chat.reasoning_budget, chat.reasoning_effort) == expected


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Full moon"), ("omitted", "")])
def test_a_thought_comes_back_with_its_block_whether_shown_or_not(display, shown):
    client = replayed(STARTED, Delta("", reasoning="Full"), Delta("Noon", reasoning=" moon"), finished())
    message = both_ways(client, thinking={"type": "adaptive", "display": display})
    assert (message.content[0].thinking, message.content[1].text) == (shown, "Noon")
    history = turns("Hi", message.to_dict()["content"], "So?")
    assert chat_of(messages=history).messages[1] == Message("assistant", "Noon", reasoning="Full moon")


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.text("aé\n", max_size=2), st.text("b\u2028 ", max_size=2)), max_size=5),
    st.booleans(),
)
def test_any_deltas_stream_as_the_whole_message(pieces, calls):
    ending = finished("length", calls=(ToolCall("a", "tide", '{"port": "Co'),) * calls)
    deltas = [Delta(said, reasoning=thought) for said, thought in pieces]
    blocks = both_ways(replayed(STARTED, *deltas, ending)).content
    assert "".join(b.text for b in blocks if b.type == "text") == "".join(d.text for d in deltas)
    assert "".join(b.thinking for b in blocks if b.type == "thinking") == "".join(d.reasoning for d in deltas)
    assert blocks and [block.input for block in blocks if block.type == "tool_use"] == [{}] * calls


def test_pauses_are_filled_with_pings_and_a_late_failure_is_an_event(monkeypatch):
    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.01)
    client = replayed(PAUSE, STARTED, Delta("No"), PAUSE, Delta("on"), finished())
    with client.messages.with_streaming_response.create(**ASK, stream=True) as response:
        assert response.text().count('event: ping\ndata: {"type": "ping"}') >= 2
    with client.messages.stream(**ASK) as stream:
        assert stream.get_final_text() == "Noon"
    with pytest.raises(anthropic.APIStatusError, match="It ended") as caught:
        list(replayed(STARTED, EngineUnavailable("It ended")).messages.create(**ASK, stream=True))
    assert caught.value.body["error"]["type"] == "api_error"


def test_a_long_run_of_pings_is_broken_by_empty_deltas(monkeypatch):
    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.001)
    long = [PAUSE] * (MOST_PINGS + 1)
    ending = finished("tool_calls", calls=(ToolCall("a", "tide", "{}"),))
    client = replayed(*long, STARTED, *long, Delta("", reasoning="Hm"), *long, ending)
    with client.messages.with_streaming_response.create(**ASK, stream=True) as response:
        names = re.findall(r"event: (\w+)", response.text().partition("event: message_start")[2])
    assert max(len(list(run)) for name, run in groupby(names) if name == "ping") == MOST_PINGS
    with client.messages.stream(**ASK) as stream:
        empty, thought, call = stream.get_final_message().content
    assert (empty.text, thought.thinking, call.name) == ("", "Hm", "tide")


@pytest.mark.slow
def test_langchain_calls_a_tool_streams_and_parses(server):
    def model(script=""):
        fields = saying(script) if script else {"extra_body": {"seed": 1}}
        return ChatAnthropic(
            model="tiny", base_url=server.url, api_key="k", max_tokens=200, model_kwargs=fields
        )

    first, *rest = model(CALL).bind_tools([TIDE]).stream("Hi")
    asked = sum(rest, first)
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("tide", {"port": "Cork"})
    answer = model("At noon").invoke(
        [HI, asked, {"role": "tool", "tool_call_id": call["id"], "content": "12"}]
    )
    assert answer.text == "At noon" and answer.usage_metadata["input_tokens"] > 0
    assert isinstance(model().with_structured_output(Forecast).invoke("Hi"), Forecast)
