"""The engine's text handling with real tokenizers."""

import re

import pytest
from sentencepiece import SentencePieceProcessor

from halfbyte.loaders.tokenizer import time_limit
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt.prepare import prepare
from halfbyte.modules.engine.request import Chat, Grammar, Message, Request, Sampling, ToolCall
from halfbyte.modules.engine.sampling.grammars import Grammars
from tests.engine.fakes import PagedRunner, ScriptedRunner, run, scores_of, text_of
from tests.tiny_models import BOS_ID, CHATML, EOS_ID, VOCAB_SIZE, write_tokenizer

HELLO = Chat((Message("user", "Hello"),))

ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content | trim }}]{% endfor %}"
)
DEAF_TO_SYSTEM = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
FIRST_SYSTEM_ONLY = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}[{{ m.content }}]{% endif %}{% endfor %}"
)
SECOND_SYSTEM = (Message("system", "Be brief."), Message("system", "In French."), Message("user", "Hi"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), "sentencepiece", CHATML)


def generate(tokenizer, script, request):
    return run(Engine(ScriptedRunner([*script, EOS_ID], vocab_size=VOCAB_SIZE), tokenizer), request)


@pytest.mark.parametrize("text", ["0,1,1,2,3,5,8,13, 21", "The quick  brown 遐😀 fox\n jumps"])
def test_prompt_and_reply_read_as_their_tokens_decoded_together(folder, text):
    tokenizer = load_tokenizer(folder)
    tokens = SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)
    assert text_of(generate(tokenizer, tokens, Request(""))) == text
    for cut in range(1, len(tokens)):
        assert text_of(generate(tokenizer, tokens[cut:], Request(tuple(tokens[:cut]), echo=True))) == text


def test_offsets_skip_the_bos_and_the_space_that_tokenizing_adds(folder):
    tokenizer = load_tokenizer(folder)
    script = tokenizer.encode("The quick fox jumps")[1:]  # scoring reads the script too
    events = generate(tokenizer, script, Request("The quick", echo=True, logprobs=0))
    text, tokens = text_of(events), scores_of(events)
    assert text == "The quick fox jumps"
    assert [token.offset for token in tokens[:2]] == [0, 0]
    assert all(text.startswith(token.piece.decode(), token.offset) for token in tokens[2:-1])


@pytest.mark.parametrize(
    ("prompt", "template"), [("Hello", None), ("<s>Hello", None), ("", None), (HELLO, CHATML), (HELLO, None)]
)
def test_a_prompt_has_exactly_one_bos(folder, prompt, template):
    tokenizer = load_tokenizer(folder)
    tokenizer.chat_template = template
    tokens = prepare(Request(prompt), tokenizer, VOCAB_SIZE, 512).tokens
    assert tokens[0] == BOS_ID and tokens.count(BOS_ID) == 1


def rendered(folder, template, roles, **options):
    messages = tuple(Message(role, role[0]) for role in roles.split()) if isinstance(roles, str) else roles
    request = Request(Chat(messages, template=template, **options))
    return prepare(request, load_tokenizer(folder), VOCAB_SIZE, 4096).text


@pytest.mark.parametrize(
    ("template", "roles", "text"),
    [
        (ALTERNATING, "system user", "[s\n\nu]"),
        (ALTERNATING, "system assistant user", "[s][a][u]"),
        (ALTERNATING, "assistant user", "[][a][u]"),
        (ALTERNATING, "user user assistant user", "[u\n\nu][a][u]"),
        (DEAF_TO_SYSTEM, "system user", "[s\n\nu]"),
        (FIRST_SYSTEM_ONLY, SECOND_SYSTEM, "[Be brief.\n\nIn French.][Hi]"),
        (FIRST_SYSTEM_ONLY, (*SECOND_SYSTEM[::2], SECOND_SYSTEM[1]), "[Be brief.][Hi\n\nIn French.]"),
        ("{% for m in messages %}[{{ m.content | replace('s', '') }}]{% endfor %}", "system user", "[][u]"),
    ],
)
def test_a_strict_template_takes_system_text_and_greetings(folder, template, roles, text):
    assert rendered(folder, template, roles) == text


@pytest.mark.parametrize("begun", ["Hel", "Hello ", "Hello\n\n"])
def test_a_continued_message_ends_the_prompt_as_it_stands(folder, begun):
    messages = (Message("user", "Hi"), Message("assistant", begun))
    assert rendered(folder, ALTERNATING, messages, continue_last=True) == f"[Hi][{begun}"


def test_tools_reach_a_template_that_knows_them_and_are_spelled_out_for_others(folder):
    tools = ({"type": "function", "function": {"name": "add"}},)
    call = ToolCall("1", "add", '{"a": 2}')
    messages = (
        Message("user", "Sum"),
        Message("assistant", "", (call,)),
        Message("tool", "4", tool_call_id="1"),
    )
    knowing = "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }} "
    knowing += "{{ messages[2].role }}"
    assert rendered(folder, knowing, messages, tools=tools) == "add 2 tool"
    text = rendered(folder, CHATML, messages, tools=tools)
    assert '"function": {"name": "add"}' in text and "user\n<tool_response>\n4\n" in text
    assert '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>' in text


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        (r'{{ "\ud800" }}', "surrogate"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for over"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "ran for over"),
    ],
)
def test_a_template_runs_no_code_and_not_for_ever(folder, monkeypatch, template, words):
    monkeypatch.setattr(time_limit, "TEMPLATE_SECONDS", 0.2)
    with pytest.raises(RequestError, match=words):
        rendered(folder, template, "user")


@pytest.mark.parametrize("grammar", ['root ::= "遐 " [0-9] [0-9] "😀"', 'start: "遐 " /[0-9]{2}/ "😀"'])
def test_a_grammar_holds_through_byte_tokens_and_a_padded_vocabulary(folder, grammar):
    engine = Engine(PagedRunner(vocab_size=VOCAB_SIZE + 9), load_tokenizer(folder))
    for seed in range(5):
        events = run(engine, Request("Hi", sampling=Sampling(seed=seed), grammar=Grammar("grammar", grammar)))
        assert re.fullmatch("遐 [0-9]{2}😀", text_of(events)) and events[-1].reason == "stop"


@pytest.mark.parametrize(
    ("text", "allowed"), [('{\n  "a": [1, 2]\n}', True), ("{\n\n}", False), ("{  }", False)]
)
def test_json_may_be_indented_but_its_whitespace_is_bounded(folder, text, allowed):
    tokenizer = load_tokenizer(folder)
    tokens = [tokenizer.backend.token_to_id(f"<0x{byte:02X}>") for byte in text.encode()]
    matcher = Grammars(tokenizer, VOCAB_SIZE).compile(Grammar("json_schema", '{"type": "object"}')).state
    assert (matcher.validate_tokens(tokens) == len(tokens)) == allowed


def test_a_template_that_refuses_the_messages_is_quoted(folder):
    tokenizer = load_tokenizer(folder)
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(RequestError, match="Roles must alternate"):
        prepare(Request(HELLO), tokenizer, VOCAB_SIZE, 512)
