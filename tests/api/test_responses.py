"""OpenAI's Responses, through its SDK and LangChain. The model is random, so a grammar scripts it."""

import json
import re

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_openai import ChatOpenAI
from openai.types.responses import Response

from halfbyte.modules.api import streaming
from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.api.openai.responses.bodies import ResponseBody
from halfbyte.modules.api.openai.responses.conversation import Conversation
from halfbyte.modules.api.openai.responses.replies import ResponseReply
from halfbyte.modules.api.openai.responses.store import MAX_HISTORY_BYTES, ResponseStore, decode
from halfbyte.modules.engine.errors import EngineUnavailable, PromptTooLong, RequestError
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import Message, ToolCall, ToolChoice
from tests.api.conftest import API_KEY, CONTEXT
from tests.api.replay import PAUSE, STARTED, Forecast, finished, replaying, saying, spelled_call
from tests.photos import data_url, saved

HI = {"role": "user", "content": "Hi"}
ASK = {"model": "gpt-any", "input": "Hi"}
GREEDY = {"temperature": 0, "max_output_tokens": 12}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"type": "function", "name": "tide", "description": "High water", "parameters": SCHEMA}
SEA = {"type": "namespace", "name": "mcp__sea__", "description": "The sea", "tools": [TIDE]}
PATCH = {"type": "custom", "name": "patch"}
CALLED = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"port": "Cork"}'}
PICTURE = [{"type": "input_image", "image_url": data_url(saved())}]


def result(output):
    return {"type": "function_call_output", "call_id": "a", "output": output}


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]


def both_ways(client, **request):
    """The whole response, once its stream is shown to say the same in its deltas, its items and its end."""
    whole = client.responses.create(**ASK | request)
    Response.model_validate(whole.to_dict())
    with client.responses.stream(**ASK | request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert without_ids(done) == without_ids(whole.output)
    assert [item.id for item in events[-1].response.output] == [item.id for item in done]
    for item in done:
        parts = getattr(item, "content", None) or getattr(item, "summary", None)
        said = parts[0].text if parts else getattr(item, "arguments", None) or item.input
        assert "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id) == said
    return whole


def conversation_of(fields):
    body = ResponseBody.model_validate(ASK | fields)
    return body, Conversation(body, list(map(decode, ResponseStore().history(body))))


def chat_of(**fields):
    return conversation_of(fields)[1].request(None).prompt


def replayed(*script):
    async def keep(response):
        pass

    async def respond(content, events):
        body, conversation = conversation_of(json.loads(content))
        return await ResponseReply(body, conversation.request(None), conversation.toolbox, [], keep).respond(
            events
        )

    return openai.OpenAI(base_url="http://127.0.0.1", api_key="k", http_client=replaying(respond, script))


def test_a_history_with_tools_gets_the_answer_of_chat_completions(client):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]}
    late = {"role": "developer", "content": "It is late."}
    request = {
        "instructions": "Be brief.",
        "input": [HI, said, CALLED, result("Noon"), late],
        "tools": [TIDE],
    }
    call = {"id": "a", "function": {"name": "tide", "arguments": CALLED["arguments"]}}
    chat = client.chat.completions.create(
        model="tiny",
        messages=[
            {"role": "system", "content": "Be brief."},
            HI,
            {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "Noon"},
            late,
        ],
        tools=[{"function": {"name": "tide", "description": "High water", "parameters": SCHEMA}}],
        temperature=0,
        max_tokens=12,
    )
    response = both_ways(client, **request, **GREEDY)
    assert (response.model, response.output_text) == ("tiny", chat.choices[0].message.content)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage = response.usage
    assert client.responses.input_tokens.count(**request).input_tokens == chat.usage.prompt_tokens
    assert (usage.input_tokens, usage.total_tokens) == (chat.usage.prompt_tokens, chat.usage.total_tokens)
    assert usage.input_tokens - 32 <= usage.input_tokens_details.cached_tokens


def test_log_probabilities_are_those_of_chat_completions(client):
    request = {"model": "tiny", "top_logprobs": 2, **saying("The dog")}
    chat = client.chat.completions.create(messages=[HI], logprobs=True, **request).choices[0].logprobs.content
    scored = client.responses.create(input="Hi", **request).output[0].content[0].logprobs
    assert "".join(each.token for each in scored) == "The dog" and len(scored[0].top_logprobs) == 2
    assert [each.logprob for each in scored] == pytest.approx([e.logprob for e in chat], abs=1e-3)


def test_a_text_format_gives_what_the_sdk_can_parse(client):
    response = client.responses.parse(**ASK, text_format=Forecast, extra_body={"seed": 1})
    assert isinstance(response.output_parsed, Forecast)


def test_a_named_call_follows_its_schema(client):
    tools = [TIDE, {"type": "function", "name": "Forecast", "parameters": Forecast.model_json_schema()}]
    choice = {"tool_choice": {"type": "function", "name": "Forecast"}, "parallel_tool_calls": False}
    (call,) = both_ways(client, tools=tools, **choice, extra_body={"seed": 1}).output
    assert call.status == "completed" and Forecast.model_validate_json(call.arguments)


def test_namespaced_and_custom_tools_are_called_and_their_calls_come_back(client):
    patch = '*** Begin\n+"a"'
    script = "\n".join([spelled_call("mcp__sea__tide", port="Cork"), spelled_call("patch", input=patch)])
    response = both_ways(client, tools=[TIDE, SEA, PATCH], **saying(script))
    tide, custom = response.output
    assert (tide.type, tide.namespace, tide.name) == ("function_call", "mcp__sea__", "tide")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    patched = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"}
    _, called, answered = chat_of(input=[HI, *response.to_dict()["output"], patched]).messages
    assert [(call.name, json.loads(call.arguments)) for call in called.tool_calls] == [
        ("mcp__sea__tide", {"port": "Cork"}),
        ("patch", {"input": patch}),
    ]
    assert answered == Message("tool", "Done", tool_call_id=custom.call_id)


def test_a_choice_picks_among_flattened_tools_whose_names_never_clash():
    def offer(choice):
        added = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
        chat = chat_of(input=[added, HI], tools=[TIDE | {"name": "mcp__sea__tide"}, SEA], tool_choice=choice)
        return [tool["function"]["name"] for tool in chat.tools], chat.tool_choice

    every = ["mcp__sea__tide", "mcp__sea__tide_", "patch"]
    assert offer("required") == (every, ToolChoice(True))
    assert offer("none") == ([], ToolChoice())
    assert offer({"type": "function", "name": "tide"}) == (every, ToolChoice(True, "mcp__sea__tide_"))
    assert offer({"type": "allowed_tools", "mode": "auto", "tools": [PATCH]}) == (["patch"], ToolChoice())


def test_what_is_stored_stands_for_the_history_but_not_the_instructions(client):
    first = client.responses.create(
        **ASK, instructions="Be brief.", tools=[TIDE], **saying(spelled_call("tide"))
    )
    assert client.responses.retrieve(first.id) == first
    answer = result("Noon") | {"call_id": first.output[0].call_id}
    reference = {"type": "item_reference", "id": first.output[0].id}
    spelled, referred, bare, chained = (
        client.responses.create(**fields, **GREEDY)
        for fields in (
            {"input": [HI, *first.output, answer]},
            {"input": [HI, reference, answer]},
            {"input": [HI, {"id": reference["id"]}, answer]},
            {"input": [answer], "previous_response_id": first.id},
        )
    )
    assert (
        len({(each.output_text, each.usage.input_tokens) for each in (spelled, referred, bare, chained)}) == 1
    )

    client.responses.delete(first.id)
    count = client.responses.input_tokens.count
    whole = [HI, *first.output, answer, *chained.output, HI]
    assert count(previous_response_id=chained.id, input="Hi") == count(input=whole)
    for attempt in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match=first.id):
            attempt(first.id)
    with pytest.raises(openai.BadRequestError, match=reference["id"]) as caught:
        client.responses.create(input=[reference])
    assert caught.value.code == "item_not_found"


def test_a_stream_is_stored_unless_it_says_not(client):
    stored, unstored = (
        list(client.responses.create(**ASK, **GREEDY, stream=True, store=store))[-1].response
        for store in (None, False)
    )
    assert client.responses.retrieve(stored.id) == stored
    with pytest.raises(openai.BadRequestError, match=unstored.id) as caught:
        client.responses.create(**ASK, previous_response_id=unstored.id)
    assert caught.value.code == "previous_response_not_found"


def remember(store, name, text, previous=None):
    history = store.history(ResponseBody(input=text, previous_response_id=previous))
    store.add({"id": name, "output": [{"id": f"msg_{name}", "role": "assistant", "content": name}]}, history)


@pytest.mark.parametrize("limit", [{"max_responses": 2}, {"max_bytes": 25_000}])
def test_the_store_drops_what_was_used_longest_ago(limit):
    store = ResponseStore(**limit)
    for name in "ab":
        remember(store, name, name * 10_000)
    store.history(ResponseBody(input=[{"id": "msg_a"}]))
    remember(store, "c", "c" * 10_000)
    with pytest.raises(HttpError, match="no response 'b'"):
        store.get("b")
    for name in "ac":
        store.delete(name)
    assert store.size == 0


def test_a_conversations_turns_share_their_items_and_references_are_bounded():
    store = ResponseStore()
    remember(store, "0", "a" * 2**20)
    for turn in range(1, 50):
        remember(store, str(turn), "More", previous=str(turn - 1))
    assert 2**20 < store.size < 1.1 * 2**20
    store.add({"id": "long", "output": [{"id": "msg", "role": "assistant", "content": "a" * 2**20}]}, [])
    with pytest.raises(RequestError, match=f"over {MAX_HISTORY_BYTES} bytes"):
        store.history(ResponseBody(input=[{"id": "msg"}] * 17))


def test_what_cannot_be_honoured_is_named_and_the_rest_is_served(client):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    response = client.responses.create(
        input=[HI, {"type": "mcp_call", "id": "m", "arguments": 1, "output": {}}, HI],
        tools=[{"type": "web_search"}, PATCH | {"format": grammar}],
        background=True,
        text={"verbosity": "low"},
        prompt_cache_key="key",
        metadata={"by": "ann"},
        max_output_tokens=1,
    )
    named = ["background", "text.verbosity", "tools.web_search", "tools.patch.format", "input.mcp_call"]
    assert [warning.split("'")[1] for warning in response.warnings] == named
    assert response.metadata == {"by": "ann"} and [tool.name for tool in response.tools] == ["patch"]


@pytest.mark.parametrize(
    "items",
    [
        [HI | {"content": PICTURE}, HI],
        [HI, CALLED, result(PICTURE)],
        [HI, CALLED, result("Attached"), HI | {"content": PICTURE}],
    ],
)
def test_an_old_picture_or_a_tools_does_not_end_the_session(client, items):
    assert "image content" in client.responses.create(input=items, max_output_tokens=1).warnings[0]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": [HI | {"content": PICTURE}]}, "Could not process image.*reads only text"),
        ({"input": []}, "input holds no message"),
        ({"input": [{"type": "function_call"}]}, "input.0: .* needs name"),
        ({"input": "\ud800"}, "surrogate|unicode"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
    ],
)
def test_a_bad_body_is_refused_by_name(server, fields, named):
    response = server.http.post("/v1/responses", content=json.dumps(ASK | fields))
    assert response.status_code == 400 and re.search(named, response.json()["error"]["message"])


def test_an_overflow_has_its_code_unless_old_turns_may_go(client):
    items = [HI | {"content": "z" * CONTEXT}, {"role": "assistant", "content": "No"}, HI]
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(input=items)
    assert caught.value.code == "context_length_exceeded"
    assert "2 old messages" in client.responses.create(input=items, truncation="auto", **GREEDY).warnings[0]


@pytest.mark.slow
def test_every_route_takes_the_key(keyed_server):
    with openai.OpenAI(base_url=f"{keyed_server.url}/v1", api_key=API_KEY, max_retries=0) as client:
        name = client.responses.create(**ASK, **GREEDY).id
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").responses.retrieve(name)
        assert client.responses.retrieve(name).id == name


@pytest.mark.parametrize(
    ("effort", "expected"), [(None, (None, None)), ("none", (False, None)), ("low", (True, "low"))]
)
def test_the_effort_switches_thinking(effort, expected):
    chat = chat_of(reasoning={"effort": effort})
    assert (chat.enable_thinking, chat.reasoning_effort) == expected


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, "content"),
        ({"reasoning": {"summary": "auto"}}, "summary"),
        ({"include": ["reasoning.encrypted_content"]}, "encrypted_content"),
    ],
)
def test_a_thought_comes_back_in_each_form_of_its_item(fields, kept):
    deltas = Delta("", reasoning="Full"), Delta("Noon", reasoning=" moon")
    response = both_ways(replayed(STARTED, *deltas, finished(reasoning_tokens=2)), **fields)
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    thought, said = response.to_dict()["output"]
    history = [HI, {"type": "reasoning", kept: thought[kept]}, said, HI]
    assert chat_of(input=history).messages[1] == Message("assistant", "Noon", reasoning="Full moon")


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.text("aé\n", max_size=2), st.text("b\u2028 ", max_size=2)), max_size=5),
    st.booleans(),
)
def test_any_deltas_stream_as_the_whole_response(pieces, calls):
    ending = finished("length", calls=(ToolCall("a", "tide", '{"port": "Co'),) * calls)
    deltas = [Delta(said, reasoning=thought) for said, thought in pieces]
    response = both_ways(replayed(STARTED, *deltas, ending), tools=[TIDE])
    assert response.output_text == "".join(delta.text for delta in deltas)
    *whole, cut = (item.status for item in response.output)
    assert cut == "incomplete" and set(whole) <= {"completed"}


def test_pauses_are_filled_with_events_even_before_the_model_is_known(monkeypatch):
    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.01)
    with replayed(PAUSE, STARTED, Delta("No"), PAUSE, Delta("on"), finished()).responses.stream(
        **ASK
    ) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Noon"
    kinds = [event.type.removeprefix("response.") for event in events]
    assert kinds.count("created") == 1 and kinds[:3] == ["created", "in_progress", "in_progress"]
    assert kinds[kinds.index("output_text.delta") + 1] == "in_progress"
    assert [event.sequence_number for event in events] == list(range(len(events)))


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (EngineUnavailable("It ended"), "server_error"),
        (PromptTooLong(9, 8, "input"), "context_length_exceeded"),
    ],
)
def test_a_late_failure_ends_the_stream_with_its_code(monkeypatch, error, code):
    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.01)
    *_, last = replayed(PAUSE, error).responses.create(**ASK, stream=True)
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert (last.response.error.code, last.response.error.message) == (code, str(error))


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [{"use_responses_api": False}, {"use_responses_api": True}, {"use_previous_response_id": True}]
)
def test_langchain_calls_a_tool_streams_and_parses(server, mode):
    def model(script=""):
        fields = saying(script) if script else {"extra_body": {"seed": 1}}
        return ChatOpenAI(model="tiny", base_url=f"{server.url}/v1", api_key="k", **mode, **fields)

    tool = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}
    first, *rest = model(spelled_call("tide", port="Cork")).bind_tools([tool]).stream("Hi")
    asked = sum(rest, first)
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("tide", {"port": "Cork"})
    answer = model("At noon").invoke(
        [HI, asked, {"role": "tool", "tool_call_id": call["id"], "content": "12"}]
    )
    assert answer.text == "At noon" and answer.usage_metadata["input_tokens"] > 0
    assert isinstance(model().with_structured_output(Forecast).invoke("Hi"), Forecast)
