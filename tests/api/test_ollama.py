"""Ollama's protocol, through its own SDK and LangChain. A grammar in `options` scripts the random model."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import ollama
import pytest
from gguf import GGUFWriter, LlamaFileType
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM

from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.modules.api import streaming
from halfbyte.modules.api.ollama.bodies import ChatBody
from halfbyte.modules.api.ollama.model_files import Prompting, Summary, read_prompting, read_summary
from halfbyte.modules.api.ollama.options import Options, keep_alive_seconds
from halfbyte.modules.api.ollama.replies import ChatReply
from halfbyte.modules.engine.errors import GenerationError, RequestError
from halfbyte.modules.engine.events import Delta, Finished, Started, Timings
from halfbyte.modules.engine.request import Message, ToolCall
from tests.api.conftest import ADMIN_KEY, API_KEY, CONTEXT, bearer
from tests.api.replay import Forecast
from tests.photos import saved

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 8, "min_tokens": 8}
OPENAI_GREEDY = {"temperature": 0, "max_tokens": 8, "extra_body": {"min_tokens": 8}}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork", "days": 3}}\n</tool_call>'


def tide(port: str, days: int | str):
    """The time of high water."""


def saying(text):
    return {"grammar": f"start: {json.dumps(text)}"}


@pytest.fixture(scope="module")
def sdk(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def prompt_of(server, route, **body):
    reply = server.http.post(f"/api/{route}", json={"_debug_render_only": True, **body})
    return reply.json()["_debug_info"]["rendered_template"]


def test_a_chat_is_the_same_whole_streamed_and_in_openais_protocol(sdk, client):
    expected = client.chat.completions.create(model="tiny", messages=HI, **OPENAI_GREEDY)
    whole = sdk.chat("tiny:latest", HI, options=GREEDY)
    *parts, last = sdk.chat("tiny:latest", HI, options=GREEDY, stream=True)
    text = expected.choices[0].message.content
    assert whole.message.content == "".join(part.message.content for part in parts) == text
    assert not any(part.done for part in parts)
    for reply in (whole, last):
        assert (reply.model, reply.done, reply.done_reason) == ("tiny:latest", True, "length")
        assert (reply.prompt_eval_count, reply.eval_count) == (expected.usage.prompt_tokens, 8)
        assert reply.total_duration > reply.prompt_eval_duration + reply.eval_duration > 1000
        assert abs(datetime.fromisoformat(reply.created_at) - datetime.now(UTC)) < timedelta(hours=1)


def test_a_stream_is_the_default_and_counts_the_reused_prompt(server):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Again? " * 40}], "options": GREEDY}
    _, reply = (server.http.post("/api/chat", json=body) for _ in range(2))
    assert reply.headers["content-type"] == "application/x-ndjson"
    last = [json.loads(line) for line in reply.text.removesuffix("\n").split("\n")][-1]
    assert 0 < last["prompt_eval_count"] - last["prompt_eval_cached_count"] <= 32
    assert all(type(value) is int for name, value in last.items() if name.endswith("_duration"))


def test_generate_uses_the_template_unless_raw(sdk, client):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    chat = sdk.chat("tiny", messages, options=GREEDY)
    assert sdk.generate("tiny", "Hi", system="Be brief.", options=GREEDY).response == chat.message.content
    expected = client.completions.create(model="tiny", prompt="Hi", **OPENAI_GREEDY)
    parts = sdk.generate("tiny", "Hi", raw=True, options=GREEDY, stream=True)
    assert "".join(part.response for part in parts) == expected.choices[0].text


def test_a_last_message_of_the_assistants_is_continued(server):
    messages = [*HI, {"role": "Assistant", "content": "Good"}]
    assert prompt_of(server, "chat", messages=messages).endswith("assistant\nGood")


def test_stop_strings_seeds_and_no_limit(sdk):
    options = saying("one two three " * 9) | {"stop": ["three"], "num_predict": -2}
    reply = sdk.generate("tiny", "Hi", options=options)
    assert (reply.response, reply.done_reason) == ("one two ", "stop")
    texts = [
        sdk.generate("tiny", "Hi", options={"seed": seed, "num_predict": 8}).response for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_logprobs_are_those_of_openais_protocol(sdk, client):
    asked = {"model": "tiny", "messages": HI, "logprobs": True, "top_logprobs": 2}
    expected = client.chat.completions.create(**asked, **OPENAI_GREEDY).choices[0].logprobs.content
    streamed = [
        each for part in sdk.chat(**asked, options=GREEDY, stream=True) for each in part.logprobs or ()
    ]
    for logprobs in (sdk.chat(**asked, options=GREEDY).logprobs, streamed):
        assert [each.token for each in logprobs] == [each.token for each in expected]
        seconds = [each.top_logprobs[1].logprob for each in expected]
        assert [each.top_logprobs[1].logprob for each in logprobs] == pytest.approx(seconds, abs=1e-2)


def test_format_constrains_the_reply(sdk):
    options = {"seed": 1}
    assert Forecast.model_validate_json(
        sdk.chat("tiny", HI, format=Forecast.model_json_schema(), options=options).message.content
    )
    assert sdk.generate("tiny", "Hi", format="json", options=GREEDY).response.lstrip().startswith("{")
    assert sdk.chat("tiny", HI, format="", options=saying("free")).message.content == "free"


def test_calls_come_as_objects_and_go_back(sdk, server):
    asked = {"model": "tiny", "messages": HI, "tools": [tide], "options": saying(f"{CALL}\n{CALL}")}
    whole = sdk.chat(**asked)
    parts = list(sdk.chat(**asked, stream=True))
    assert [call for part in parts for call in part.message.tool_calls or ()] == whole.message.tool_calls
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls]
    assert calls == [("tide", {"port": "Cork", "days": 3})] * 2
    assert (whole.message.content, whole.done_reason, parts[-1].done_reason) == ("", "stop", "stop")
    result = {"role": "tool", "tool_name": "tide", "content": "At noon"}
    messages = [*HI, whole.message.model_dump(), result, result]
    prompt = prompt_of(server, "chat", messages=messages, tools=[{"function": {"name": "tide"}}])
    assert prompt.count("Cork") == prompt.count("At noon") == 2


@pytest.mark.parametrize("arguments", ['"Cork"', '["Cork"]'])
def test_arguments_that_are_no_object_become_a_warning(server, arguments):
    options = saying(f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call>')
    body = {"messages": HI, "tools": [{"function": {"name": "tide"}}], "options": options}
    *_, called, last = map(json.loads, server.http.post("/api/chat", json=body).text.splitlines())
    assert called["message"]["tool_calls"][0]["function"]["arguments"] == {}
    assert "Cork" in last["warnings"][0]


def test_a_suffix_that_the_model_cannot_use_is_named(server):
    body = {"prompt": "a = ", "suffix": "b", "options": GREEDY, "stream": False}
    assert "suffix was ignored" in server.http.post("/api/generate", json=body).json()["warnings"][0]


def test_langchain(server, sdk):
    where = {"base_url": server.url, "client_kwargs": {"trust_env": False}, "validate_model_on_init": True}
    model = ChatOllama(model="tiny", seed=1, num_ctx=16, **where)
    assert isinstance(model.with_structured_output(Forecast).invoke("Hi"), Forecast)
    call = model.bind_tools([tide]).invoke("Hi", options=saying(CALL))
    assert [(each["name"], each["args"]) for each in call.tool_calls] == [
        ("tide", {"port": "Cork", "days": 3})
    ]
    history = [HumanMessage("Hi"), call, ToolMessage("At noon", tool_call_id=call.tool_calls[0]["id"])]
    answer = model.bind_tools([tide]).invoke(history, options=saying("Noon."))
    assert answer.content == "Noon."
    assert answer.usage_metadata["input_tokens"] > call.usage_metadata["input_tokens"]
    options = {"seed": 2, "num_predict": 8}
    streamed = "".join(OllamaLLM(model="tiny", **options, **where).stream("Hi"))
    assert streamed == sdk.generate("tiny", "Hi", options=options).response != ""


def test_what_has_no_effect_is_named_but_not_how_ollama_would_load(server):
    options = GREEDY | {"num_ctx": 4, "num_gpu": 1, "mirostat": 2, "tfs_z": 1, "temprature": 0, "top_k": None}
    body = {"model": "llama3", "prompt": "Hi", "stream": False, "template": "{{ .Prompt }}", "context": [1]}
    reply = server.http.post(
        "/api/generate", json=body | {"options": options, "images": None, "temperature": 0}
    ).json()
    assert (reply["model"], reply["eval_count"]) == ("tiny", 8)
    named = [warning.split("'")[1] for warning in reply["warnings"]]
    assert named == ["options.mirostat", "options.temprature", "temperature", "template", "context", "llama3"]


def test_a_long_chat_loses_its_oldest_turns_unless_truncate_is_false(server):
    messages = [{"role": "user", "content": "z" * CONTEXT}, {"role": "assistant", "content": "Oh"}, *HI]
    body = {"messages": messages, "stream": False, "options": GREEDY}
    assert "2 old messages" in server.http.post("/api/chat", json=body).json()["warnings"][0]
    refusal = server.http.post("/api/chat", json=body | {"truncate": False, "stream": True})
    assert refusal.status_code == 400 and f"context holds {CONTEXT}" in refusal.json()["error"]


@pytest.mark.parametrize(
    ("ask", "status", "words"),
    [
        (lambda sdk: sdk.chat("tiny", [HI[0] | {"images": [saved()]}]), 400, "cannot see pictures"),
        (lambda sdk: list(sdk.generate("tiny", images=[saved()], stream=True)), 400, "cannot see pictures"),
        (lambda sdk: sdk.chat("tiny", HI, keep_alive="soon"), 400, "keep_alive is 'soon'"),
        (lambda sdk: sdk.chat("tiny", HI, options={"top_k": "many"}), 400, "options.top_k"),
        (lambda sdk: sdk.chat("tiny", HI, format={"type": "sailor"}), 400, "format"),
        (lambda sdk: sdk.chat("tiny", HI, format="json", options=saying("a")), 400, "both constrain"),
        (lambda sdk: sdk.show("llama3"), 404, "'llama3' not found"),
        (lambda sdk: sdk.generate("llama3", keep_alive=0), 404, "'llama3' not found"),
        (lambda sdk: sdk.pull("llama3"), 400, "halfbyte download"),
        (lambda sdk: sdk.delete("tiny"), 400, "halfbyte remove"),
        (lambda sdk: sdk.copy("tiny", "other"), 400, "no /api/copy"),
    ],
)
def test_refusals(sdk, ask, status, words):
    with pytest.raises(ollama.ResponseError) as refusal:
        ask(sdk)
    assert refusal.value.status_code == status and words in refusal.value.error


def test_the_loaded_model_is_described(sdk, server, folder):
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 13, 4)
    (listed,), (running,) = sdk.list().models, sdk.ps().models
    assert (listed.model, listed.size) == ("tiny:latest", (folder / "model.safetensors").stat().st_size)
    assert (running.model, running.digest, running.context_length) == (listed.model, listed.digest, CONTEXT)
    assert running.expires_at > datetime.now(UTC) + timedelta(days=365)
    shown = sdk.show(listed.model)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == CONTEXT
    assert (shown.capabilities, shown.details.family) == (["completion", "tools"], "llama")
    for_continue = server.http.post("/api/show", json={"name": "tiny"}).json()
    assert for_continue["parameters"].split() == ["num_ctx", str(CONTEXT)]
    assert ".Suffix" not in for_continue["template"]


def test_a_model_is_described_from_its_files_alone(tmp_path):
    writer = GGUFWriter(tmp_path / "coder.gguf", "qwen2")
    writer.add_file_type(LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_context_length(4096)
    writer.add_token_list(["a", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    writer.add_chat_template("{{ messages }}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    coder = LocalModel(name="coder", path=tmp_path / "coder.gguf")
    summary = read_summary(coder)
    assert (summary.family, summary.precision, summary.context_length) == ("qwen2", "Q4_K_M", 4096)
    assert read_prompting(coder) == Prompting("{{ messages }}", can_infill=True)
    coder.path.write_bytes(b"GGUF damaged")
    assert (read_summary(coder), read_prompting(coder)) == (Summary(), Prompting())

    (tmp_path / "config.json").write_text('{"model_type": "bert", "max_position_embeddings": 512}')
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    assert read_summary(LocalModel(name="embedder", path=tmp_path)).context_length == 256


@pytest.mark.slow
def test_keys(keyed_server):
    def sdk(key):
        return ollama.Client(keyed_server.url, headers=bearer(key), trust_env=False)

    with sdk("wrong") as stranger, pytest.raises(ollama.ResponseError, match=r"Unauthorized.*401"):
        stranger.list()
    with sdk(API_KEY) as user, sdk(ADMIN_KEY) as admin:
        assert len({model.digest for model in user.list().models}) == 3
        assert user.show("second").parameters.split() == ["num_ctx", "128"]
        assert user.chat("first", HI, options=GREEDY, keep_alive=0).eval_count == 8
        for ask in ({"model": "first", "keep_alive": 0}, {"model": "second:latest", "prompt": "Hi"}):
            with pytest.raises(ollama.ResponseError, match=r"admin key.*403"):
                user.generate(**ask)
        assert [model.model for model in admin.ps().models] == ["first:latest"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (90, 90),
        ("90", 90),
        ("0", 0),
        ("5m", 300),
        ("1h30m0.5s", 5400.5),
        ("250ms", 0.25),
        (-1, None),
        ("-1m", None),
        (1e300, None),
    ],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert keep_alive_seconds(given) == seconds


@pytest.mark.parametrize("given", ["", "m", "5 m", "5d", "1h30", "nan", float("nan"), "1s" * 100])
def test_other_keep_alives_are_refused(given):
    with pytest.raises(RequestError, match="keep_alive"):
        keep_alive_seconds(given)


def test_options_have_ollamas_defaults_and_meanings():
    def sampling(model_defaults, **options):
        return Options(**options).to_request("", None).with_defaults(model_defaults).sampling

    plain = sampling({"top_k": 20})
    assert (plain.temperature, plain.top_k, plain.top_p, plain.repetition_penalty_range) == (0.8, 20, 0.9, 64)
    assert sampling({}, repeat_last_n=-1, repeat_penalty=1.2).repetition_penalty_range == 0
    assert sampling({"repetition_penalty": 1.2}, repeat_last_n=0).repetition_penalty == 1


def test_continues_thoughts_and_the_sdks_unions_are_understood():
    messages = [*HI, {"role": "thinking", "content": "Hm"}, {"role": "assistant", "content": "Yes"}, *HI]
    tools = [ollama._utils.convert_function_to_tool(tide).model_dump(), {"type": "web_search"}]
    body = ChatBody(messages=messages, tools=tools, think="max")
    chat = body.to_request().prompt
    assert chat.messages[1:-1] == (Message("assistant", "Yes", reasoning="Hm"),)
    (tool,) = chat.tools
    assert tool["function"]["parameters"]["properties"]["days"]["type"] == ["integer", "string"]
    assert (chat.enable_thinking, chat.reasoning_effort, body.ignored()) == (True, "max", ["tools.1"])


def test_the_nulls_of_gos_tools_are_dropped():
    port = {"type": "string", "enum": None, "default": None}
    parameters = {"type": "", "required": None, "properties": {"port": port}}
    body = ChatBody(messages=HI, tools=[{"function": {"name": "tide", "parameters": parameters}}])
    expected = {"properties": {"port": {"type": "string", "default": None}}}
    assert body.to_request().prompt.parameters == {"tide": expected}


def writes(respond, events, pause=lambda sent: asyncio.sleep(0)):
    """What a reply to these events writes, a write at a time."""
    sent = []

    async def source():
        for event in events:
            await pause(sent)
            if isinstance(event, Exception):
                raise event
            yield 0, event

    async def send(message):
        sent.extend(filter(None, [message.get("body")]))

    async def run():
        await (await respond(source()))({"type": "http"}, None, send)

    asyncio.run(run())
    return sent


TEXTS = st.text('a"\n\u2028\U0001f30a', max_size=3)


@settings(max_examples=30)
@given(st.lists(st.builds(Delta, TEXTS, reasoning=TEXTS), max_size=5), st.integers(0, 2))
def test_a_whole_reply_is_its_lines_joined(deltas, count):
    calls = tuple(ToolCall(f"call_{index}", "tide", '{"days": 3}') for index in range(count))
    events = [Started("m", 1, 0), *deltas, Finished("stop", Timings(0, 1, 1.5, 1, 1.5, 3), calls)]
    (whole,) = (json.loads(each)["message"] for each in writes(ChatReply("m").whole, events))
    lines = writes(ChatReply("m").stream, events)
    assert all(line.decode().splitlines(keepends=True) == [line.decode()] for line in lines)
    parts = [json.loads(line)["message"] for line in lines]
    for name in ("content", "thinking"):
        assert "".join(part.get(name, "") for part in parts) == whole.get(name, "")
    assert [call for part in parts for call in part.get("tool_calls", ())] == whole.get("tool_calls", [])


def test_a_pause_is_filled_with_empty_parts_and_a_late_error_is_a_line(monkeypatch):
    async def until_a_write(sent):
        count = len(sent)
        while len(sent) == count:
            await asyncio.sleep(0.001)

    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.005)
    events = [Started("m", 1, 0), GenerationError("It broke")]
    *fillers, last = writes(ChatReply("m").stream, events, until_a_write)
    parts = [ollama.ChatResponse.model_validate_json(line) for line in fillers]
    assert {(part.message.content, part.done) for part in parts} == {("", False)}
    assert last == b'{"error":"It broke"}\n'
