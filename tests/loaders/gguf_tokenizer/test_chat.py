"""What a GGUF says of a chat: its templates, its stop tokens and its sampling defaults."""

import logging

import pytest

from halfbyte.loaders.tokenizer.gguf import gguf_sampling_defaults, save_gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.sampling import SAMPLERS
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.api.fields import GenerationFields
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt.prepare import render
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling
from tests.loaders.gguf_tokenizer.vocabularies import KINDS, PATH, bpe, load, sentencepiece, spelled

TURNS = (Message("system", "S"), Message("user", "U"), Message("assistant", "A"), Message("user", "V"))
TOOLS = ({"type": "function", "function": {"name": "add"}},)
TEMPLATE = "tokenizer.chat_template"


def prompt(tokenizer, messages=TURNS[1:2], **options):
    return render(Request(Chat(messages, **options)), tokenizer, 10_000)


def sampling(**values):
    return {f"general.sampling.{key}": value for key, value in values.items()}


@pytest.mark.parametrize(
    ("metadata", "stops"),
    [
        (sentencepiece(["<a>", "<b>", "<c>"], eot_token_id=287, eom_token_id=288), {"</s>", "<a>", "<b>"}),
        (sentencepiece(["<a>", "<b>"], eos_token_ids=[2, 288]), {"</s>", "<b>"}),
        (bpe(["<|eot_id|>"], ["<|im_end|>"], ["<eos>"]), {"<stop>", "<|eot_id|>", "<|im_end|>", "<eos>"}),
        (bpe(["<|end|>"]), {"<stop>", "<|end|>"}),
        (bpe(["<|end|>", "<|return|>", "<|call|>"]), {"<stop>", "<|return|>", "<|call|>"}),
        (bpe(["[gMASK]", "<|user|>", "<|observation|>"]), {"<stop>", "<|user|>", "<|observation|>"}),
        (bpe(["<|user|>", "<|observation|>"]), {"<stop>"}),
        (bpe(["</s>"]), {"<stop>", "</s>"}),
        (bpe(user=["</s>"]), {"<stop>"}),
    ],
)
def test_stop_tokens_are_the_stated_ones_and_the_usual_spellings(metadata, stops):
    tokenizer = load(metadata)
    assert set(spelled(tokenizer, tokenizer.eos_ids)) == stops
    assert tokenizer.eos_ids <= tokenizer.special_ids


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>", "  {% if true %}\n{% endif %}"])
def test_a_chat_starts_with_one_bos_whether_or_not_the_template_writes_it(start):
    tokenizer = load(sentencepiece() | {TEMPLATE: start + "{{ messages[0].content }}"})
    assert prompt(tokenizer).tokens == tokenizer.encode("U")


def test_a_chat_with_tools_takes_the_template_for_them_unless_the_user_has_given_one():
    named = {f"{TEMPLATE}.tool_use": "use {{ tools[0].function.name }}", f"{TEMPLATE}s": ["tool_use"]}
    tokenizer = load(bpe() | {TEMPLATE: "{{ 'plain' }}", **named})
    assert (prompt(tokenizer).text, prompt(tokenizer, tools=TOOLS).text) == ("plain", "use add")
    tokenizer.replace_template("my tools")
    assert prompt(tokenizer, tools=TOOLS).text == "my tools"


def test_a_files_template_stays_in_the_sandbox():
    with pytest.raises(RequestError, match="unsafe"):
        prompt(load(bpe() | {TEMPLATE: "{{ messages.__class__.__mro__ }}"}))


CHATML = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n"
)
LAYOUTS = {
    "<|im_start|> <|im_end|>": CHATML,
    "<|start_header_id|> <|end_header_id|> <|eot_id|> <|im_start|> <|im_end|>": CHATML,
    "<|start_header_id|> <|end_header_id|> <|eot_id|>": (
        "<bos><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
    ),
    "<start_of_turn> <end_of_turn>": (
        "<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n"
    ),
    "<|user|> <|assistant|> <|end|>": (
        "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n<|user|>\nV<|end|>\n<|assistant|>\n"
    ),
    "<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>": (
        "<|start|>developer<|message|># Instructions\n\nS<|end|><|start|>user<|message|>U<|end|>"
        "<|start|>assistant<|channel|>final<|message|>A<|end|><|start|>user<|message|>V<|end|>"
        "<|start|>assistant<|channel|>final<|message|>"
    ),
    "[gMASK] <sop> <|system|> <|assistant|> <|user|>": (
        "[gMASK]<sop><|system|>\nS<|user|>\nU<|assistant|>\nA<|user|>\nV<|assistant|>\n"
    ),
    "[INST] [/INST] </s>": "<bos>[INST]S\n\nU[/INST]A</s>[INST]V[/INST]",
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [INST] [/INST] </s>": (
        "<bos>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]"
    ),
}


@pytest.mark.parametrize("markers", LAYOUTS)
def test_a_file_with_no_template_gets_the_one_that_its_tokens_belong_to(markers, caplog):
    caplog.set_level(logging.INFO)
    tokenizer = load(bpe(normal=markers.split()))  # not even marked as control tokens
    rendered = prompt(tokenizer, TURNS)
    assert rendered.text == LAYOUTS[markers]
    assert tokenizer.backend.token_to_id(markers.split()[-1]) in tokenizer.eos_ids
    written = {marker for marker in markers.split() if marker in rendered.text}
    assert written <= set(spelled(tokenizer, rendered.tokens))
    assert "has no chat template; using the built-in one" in caplog.text
    assert '"name": "add"' in prompt(tokenizer, TURNS, tools=TOOLS).text


@pytest.mark.parametrize("name", ["chatml", "mistral-v7-tekken"])
def test_a_formats_name_in_place_of_a_template_does_not_become_the_prompt(name, caplog):
    assert prompt(load(bpe(["<|im_start|>", "<|im_end|>"]) | {TEMPLATE: name}), TURNS).text == CHATML
    assert prompt(load(bpe() | {TEMPLATE: name})).text == "User: U\nAssistant:"
    assert f"ignoring the chat template '{name}', which is not Jinja" in caplog.text


@pytest.mark.parametrize(
    "metadata", [bpe(), bpe(["<|im_start|>", "<|im_end|>"]) | {"general.name": "Qwen3 0.6B Base"}]
)
def test_a_base_model_gets_a_transcript(metadata):
    assert prompt(load(metadata)).text == "User: U\nAssistant:"


@pytest.mark.parametrize(
    ("stated", "expected", "warned"),
    [
        ({"temp": 0.699999988079071, "top_k": 20}, {"temperature": 0.7, "top_k": 20}, False),
        ({"top_k": -1, "mirostat": 0, "mirostat_tau": 5.0}, {"top_k": 0}, False),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {"repetition_penalty": 1}, False),
        ({"top_p": 1.5, "min_p": 0.05}, {"min_p": 0.05}, True),
        ({"temp": float("nan"), "top_k": 1.5, "top_p": "0.9", "min_p": [0.1]}, {}, True),
        ({"mirostat": 2}, {}, True),
    ],
)
def test_sampling_defaults_are_read_or_warned_of(stated, expected, warned, caplog):
    assert gguf_sampling_defaults(sampling(**stated), PATH) == expected
    assert ("ignoring sampling defaults" in caplog.text) == warned


@pytest.mark.parametrize("key", SAMPLERS)
def test_a_request_can_carry_any_default_that_is_read(key):
    name, _, *limits = SAMPLERS[key]
    for value in limits:
        defaults = gguf_sampling_defaults(sampling(**{key: value}), PATH)
        assert getattr(Sampling(**defaults), name) == max(value, 0)


@pytest.mark.parametrize(
    ("body", "preset", "expected"),
    [
        ({}, None, (0.6, 20, 1.1)),
        ({"temperature": None}, None, (0.6, 20, 1.1)),
        ({"temperature": 1, "top_k": -1, "rep_pen": 1}, None, (1, 0, 1)),
        ({"do_sample": False}, None, (0, 20, 1.1)),
        ({"top_k": 5}, {"temperature": 0.2}, (0.2, 20, 1.1)),
    ],
)
def test_the_models_defaults_fill_what_a_request_or_its_preset_leaves_out(body, preset, expected):
    request = GenerationFields.model_validate(body).to_request("a", preset)
    used = request.with_defaults({"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}).sampling
    assert (used.temperature, used.top_k, used.repetition_penalty) == expected


def test_a_file_with_no_types_still_has_its_bos_and_eos_whole():
    metadata = sentencepiece()
    del metadata["tokenizer.ggml.token_type"]
    assert load(metadata).encode("<s>a\n</s>") == load(sentencepiece()).encode("<s>a\n</s>")


def test_a_letter_that_is_named_as_the_bos_stays_a_letter_when_saved(tmp_path):
    metadata = bpe(bos_token_id=bpe()["tokenizer.ggml.tokens"].index("e"))
    save_gguf_tokenizer(metadata, PATH, tmp_path)
    assert load_tokenizer(tmp_path).encode("the") == load(metadata).encode("the") == load(bpe()).encode("the")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pre", "model_type"),
    [*((kind, "gpt-2", "llama") for kind in KINDS), (bpe, "qwen2", "qwen2"), (bpe, "smollm", "gpt2")],
)
def test_a_saved_tokenizer_gives_the_same_ids_to_transformers_and_to_us(kind, pre, model_type, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    metadata = kind(["<|im_end|>"], ["<think>"], ["", "he"], pre=pre) | sampling(temp=0.6, penalty_repeat=1.1)
    metadata |= {TEMPLATE: "{{ messages[0].content }}<|im_end|>", f"{TEMPLATE}.tool_use": "{{ tools }}"}
    save_gguf_tokenizer(metadata, PATH, tmp_path)
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    original, ours, theirs = load(metadata), load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("", " the  hello 1234's", "a<|im_end|>b <think>\n🦙 cafe\u0301 <|endoftext|>"):
        assert ours.encode(text) == theirs.encode(text) == original.encode(text)
    chat = theirs.apply_chat_template([{"role": "user", "content": "U"}], return_dict=False)
    assert chat == prompt(ours).tokens == prompt(original).tokens
    assert (ours.eos_ids, ours.named_tokens) == (original.eos_ids, original.named_tokens)
    generation = GenerationConfig.from_pretrained(tmp_path)
    generation.validate(strict=True)
    assert (generation.temperature, generation.repetition_penalty) == (0.6, 1.1)
    assert set(generation.eos_token_id) == original.eos_ids
