"""Text to ids and back, on small vocabularies."""

import json
import re

import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.tokenizer.gguf.rules import RULES
from halfbyte.modules.engine.detokenizer import Detokenizer
from halfbyte.modules.engine.request import Grammar
from halfbyte.modules.engine.sampling.grammars import Grammars
from tests.gguf_writer import Contents
from tests.loaders.gguf_tokenizer.vocabularies import (
    KINDS,
    PATH,
    bpe,
    keys,
    load,
    plain_bpe,
    sentencepiece,
    spelled,
    trained_bpe,
)
from tests.server_process import CHECKOUT

WORDS = [
    "the",
    "hello",
    "a",
    "b",
    "c",
    "l",
    "he",
    " ",
    "  ",
    " " * 7,
    "\n",
    "12",
    "é",
    "🦙",
    "'s",
    "\0",
    "你好",
    "\u0301",
]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=20).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return load(request.param(control=["<|x|>"], user=["<think>"]))


def slow_sentencepiece(metadata, text):
    """Joins the best-scored pair of neighbours, the leftmost among equals, until none is a token."""
    score = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))
    parts = list(f" {text}".replace(" ", "▁")) if text else []
    while pairs := [at for at in range(len(parts) - 1) if parts[at] + parts[at + 1] in score]:
        at = max(pairs, key=lambda at: score[parts[at] + parts[at + 1]])
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    as_bytes = {part: [f"<0x{byte:02X}>" for byte in part.encode()] for part in parts if part not in score}
    return [token for part in parts for token in as_bytes.get(part, [part])]


def test_sentencepiece_follows_the_scores():
    metadata = sentencepiece()
    tokenizer = load(metadata)

    @given(TEXTS)
    def check(text):
        assert spelled(tokenizer, tokenizer.encode(text)) == ["<s>", *slow_sentencepiece(metadata, text)]

    check()


def test_scores_that_a_converter_lost_follow_from_the_ids():
    tokenizer, scoreless = load(sentencepiece()), load(sentencepiece(scores=[-1000.0] * 1000))
    text = "abc   the     hello aaaa"
    assert scoreless.encode(text) == tokenizer.encode(text)


@pytest.mark.slow
def test_bpe_equals_the_tokenizer_that_it_was_written_from():
    tokenizer = load(bpe())

    @given(TEXTS)
    def check(text):
        assert tokenizer.encode(text) == trained_bpe().encode(text).ids

    check()


@settings(max_examples=40)
@given(text=TEXTS)
def test_text_comes_back_whole_and_as_a_stream(tokenizer, text):
    ids = tokenizer.encode(text, add_bos=False)
    assert tokenizer.decode(ids) == text
    stream = Detokenizer()
    assert "".join(stream.add(tokenizer.token_bytes(token)) for token in ids) in (text, f" {text}")


def test_whole_tokens_are_matched_anywhere_and_only_control_ones_are_hidden(tokenizer):
    ids = tokenizer.encode("a<|x|><think>", add_bos=False)
    assert spelled(tokenizer, ids[-2:]) == ["<|x|>", "<think>"]
    assert tokenizer.decode(ids) == "a<|x|><think>"
    assert tokenizer.decode(ids, skip_special=True) == "a<think>"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "▁a <|x|> ▁a <think> ▁ <0x0A> ▁a"),
        (keys(add_space_prefix=False), "a <|x|> a <think> <0x0A> ▁a"),
        ({"general.architecture": "gemma3"}, "a <|x|> a <think> <0x0A> ▁a"),
        ({"general.name": "Phi 3"}, "▁a <|x|> ▁a <think> ▁ <0x0A> ▁a"),
        ({"general.name": "Phi-3-mini"}, "▁a <|x|> ▁a <think> ▁a"),
    ],
)
def test_sentencepiece_puts_a_space_after_whole_tokens(changes, expected):
    tokenizer = load(sentencepiece(control=["<|x|>"], user=["<think>"]) | changes)
    assert spelled(tokenizer, tokenizer.encode("a<|x|>a<think>\n a", add_bos=False)) == expected.split()


@pytest.mark.parametrize(
    ("metadata", "adds_bos"),
    [
        (sentencepiece(), True),
        (sentencepiece(add_bos_token=False), False),
        (sentencepiece(bos_token_id=2**32 - 1), False),
        (bpe(), False),
        (bpe(add_bos_token=True, add_eos_token=True), True),
        (bpe(pre="llama-bpe"), True),
        (plain_bpe(add_bos_token=False), True),
    ],
)
def test_a_text_gets_one_bos_or_none_and_never_an_eos(metadata, adds_bos):
    tokenizer = load(metadata)
    bare, bos = tokenizer.encode("a", add_bos=False), [tokenizer.bos_id] * adds_bos
    assert tokenizer.encode("a") == bos + bare
    assert tokenizer.encode(tokenizer.decode(bos) + "a") == bos + bare


SAMPLE = "It's  aB 12345 ?!/\n\n你好e\u0301"
SPLITS = {
    "gpt-2": "It|'s| | aB| 12345| ?!/|\n|\n|你好e|\u0301",
    "smollm": "It|'s| | aB| |1|2|3|4|5| ?!/|\n|\n|你好e|\u0301",
    "falcon": "It|'|s| | aB| |123|45| |?!/|\n|\n|你好e|\u0301",
    "bloom": "It's| | aB| 12345| ?!|/|\n\n|你好e\u0301",
    "llama-bpe": "It|'s| | aB| |123|45| ?!/\n\n|你好e|\u0301",
    "qwen2": "It|'s| | aB| |1|2|3|4|5| ?!/\n\n|你好e|\u0301",
    "qwen35": "It|'s| | aB| |1|2|3|4|5| ?!/\n\n|你好e\u0301",
    "seed-coder": "It|'s| | aB| |1|2|3|4|5| ?!/|\n\n|你好e|\u0301",
    "gpt-4o": "It's| | a|B| |123|45| ?!/\n\n|你好e\u0301",
    "tekken": "It|'s| | a|B| |1|2|3|4|5| ?!/\n\n|你好e\u0301",
    "kimi-k2": "It's| | a|B| |123|45| ?!/\n\n|你好|e\u0301",
    "deepseek-v3": "It|'s| | aB| |123|45| ?!/\n\n|你好|e\u0301",
}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_loses_no_text_and_is_documented(name):
    cuts = load(bpe(pre=name)).backend.pre_tokenizer.pre_tokenize_str(SAMPLE)
    pieces = [SAMPLE[start:end] for _, (start, end) in cuts]
    assert "".join(pieces) == SAMPLE
    assert name not in SPLITS or "|".join(pieces) == SPLITS[name]
    assert f"`{name}`" in (CHECKOUT / "docs/tokenizers.md").read_text()


@pytest.mark.parametrize(("pre", "tokens"), [("llama-bpe", 1), ("dbrx", 3)])
def test_some_rules_take_a_word_that_no_merge_makes(pre, tokens):
    assert len(load(bpe(normal=["xyz"], pre=pre)).encode("xyz", add_bos=False)) == tokens


@pytest.mark.parametrize(
    ("pre", "stated", "composed"),
    [("qwen2", None, True), ("qwen35", None, True), ("qwen2", False, False), ("gpt-2", True, True)],
)
def test_accents_are_composed_where_the_model_expects_it(pre, stated, composed):
    tokenizer = load(bpe(pre=pre) | ({} if stated is None else {"tokenizer.ggml.normalizer.nfc": stated}))
    assert (tokenizer.encode("cafe\u0301") == tokenizer.encode("café")) == composed


@pytest.mark.parametrize("pre", ["", "default"])
@pytest.mark.parametrize(
    ("architecture", "token", "rule"),
    [
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("llama", "[INST]", "tekken"),
        ("gptoss", "<|x|>", "gpt-4o"),
        ("qwen3", "<|x|>", "qwen2"),
        ("gptneox", "<|x|>", "gpt-2"),
    ],
)
def test_a_rule_that_the_file_leaves_out_follows_from_the_model(pre, architecture, token, rule):
    guessed = load(bpe([token], pre=pre) | {"general.architecture": architecture})
    stated = load(bpe([token], pre=rule))
    assert (guessed.backend.to_str(), guessed.adds_bos) == (stated.backend.to_str(), stated.adds_bos)


def test_a_rule_that_cannot_be_guessed_is_warned_of(caplog):
    assert load(bpe(pre="")).encode("the")
    assert "names no splitting rule" in caplog.text


def test_gemmas_turn_markers_are_matched_whole_though_the_file_calls_them_text():
    markers = ["<start_of_turn>", "<end_of_turn>"]
    tokenizer = load(sentencepiece(normal=markers) | {"tokenizer.chat_template": "{{ messages }}"})
    assert spelled(tokenizer, tokenizer.encode("".join(markers), add_bos=False)) == markers


def test_ollamas_gemma_4_is_not_sentencepiece():
    assert load(plain_bpe(model="llama", pre="gemma4")).backend.to_str() == load(plain_bpe()).backend.to_str()


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_without_a_row_and_padding_are_left_out(kind):
    rows = len(kind()["tokenizer.ggml.tokens"])
    tokenizer = load(kind(control=["<|im_end|>"], eot_token_id=rows), rows)
    assert max(*tokenizer.encode("<|im_end|>"), *tokenizer.eos_ids) < rows == tokenizer.vocab_size
    padded = kind(normal=["[PAD1]"])
    padded["tokenizer.ggml.token_type"][-1] = int(TokenType.UNUSED)
    assert load(padded).vocab_size == rows


@pytest.mark.parametrize("kind", KINDS)
def test_empty_repeated_and_undecodable_tokens_keep_every_id(kind, tmp_path):
    odd = ["", "he", "<|x|>", "#1#", "#2#", "", "last"]
    path = Contents({"general.architecture": "llama", **kind(["<|x|>"], normal=odd)}, {}).write(
        tmp_path / PATH
    )
    path.write_bytes(path.read_bytes().replace(b"#1#", b"#\xfe#").replace(b"#2#", b"#\xff#"))
    tokenizer, clean = load(read_header(path).metadata), load(kind(["<|x|>"]))
    ids = range(clean.vocab_size, tokenizer.vocab_size)
    assert [tokenizer.decode([token]) for token in ids] == [re.sub(r"\d", "\ufffd", text) for text in odd]
    assert tokenizer.special_ids - clean.special_ids == {ids[2]}
    assert tokenizer.encode("he<|x|>he") == clean.encode("he<|x|>he")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_grammar_allows_only_tokens_whose_text_fits(kind):
    tokenizer = load(kind(["<|x|>"], normal=["", "he"]))
    schema = {"type": "string", "maxLength": 30}
    grammars, random = Grammars(tokenizer, tokenizer.vocab_size + 3), np.random.default_rng(0)
    for _ in range(10):
        matcher, ids = grammars.compile(Grammar("json_schema", json.dumps(schema))).state, []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert allowed.max() < tokenizer.vocab_size - 2 and not tokenizer.special_ids & set(allowed)
            ids.append(int(random.choice(allowed)))
            assert matcher.consume_token(ids[-1])
        assert len(json.loads(b"".join(map(tokenizer.token_bytes, ids)))) <= 30


def without(metadata, key):
    return {name: value for name, value in metadata.items() if name != f"tokenizer.ggml.{key}"}


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (bpe(pre="nova\n9"), r"the splitting rule 'nova\n9' (tokenizer.ggml.pre) is not supported"),
        (bpe(model="rwkv"), "the kind of tokenizer 'rwkv'"),
        (plain_bpe(**{"metaspace.prepend_scheme": "first"}), "leading space 'first'"),
        ({}, "tokenizer.ggml.model is missing"),
        (without(bpe(), "tokens"), "tokenizer.ggml.tokens is missing"),
        (without(bpe(), "merges"), "tokenizer.ggml.merges is missing"),
        (sentencepiece(tokens=[]), "has no tokens"),
        (sentencepiece(tokens=[1, 2]), "tokens is [1, 2], but should be an array of strings"),
        (sentencepiece(scores=[0.0]), "scores has 1 entries for 287 tokens"),
        (sentencepiece(scores=[float("nan")] * 287), "should be an array of numbers"),
        (sentencepiece(token_type="1"), "token_type is '1', but should be an array of numbers"),
        (sentencepiece(eos_token_id=287), "eos_token_id is 287, but should be the id of one of its 287"),
        (sentencepiece(eos_token_ids=[2, 999]), "eos_token_ids is [2, 999]"),
        (sentencepiece(add_bos_token="yes"), "should be true or false"),
        (sentencepiece(normal=["a" * 1025]), "1025 characters, and the limit is 1024"),
        (sentencepiece() | {"tokenizer.chat_template": 3}, "chat_template is 3, but should be a string"),
        (bpe(normal=["é" * 30], merges=[f"{'é' * 30} e"]), "need tokens that it lacks"),
        (bpe(merges=["h e", "he"]), "the merge 'he' is not two tokens"),
        (bpe(merges=["h e", "q q"]), "1 of its 2 merges, such as 'q q', need tokens that it lacks"),
    ],
)
def test_bad_metadata_gets_one_line_with_the_cause_and_the_way_out(metadata, cause):
    with pytest.raises(LoadError, match=rf"\Atiny.gguf: .*{re.escape(cause)}.*--tokenizer.*\Z"):
        load(metadata)


def test_a_few_stray_merges_are_left_out(caplog):
    tokenizer = load(bpe(merges=["h e"] * 200 + ["q q"]))
    assert spelled(tokenizer, tokenizer.encode("heqq")) == ["he", "q", "q"]
    assert "1 of its 201 merges" in caplog.text


SCALARS = st.integers(-2, 2**32) | st.floats() | st.booleans() | st.text(max_size=4)
NAMES = [*bpe(), *keys(scores=0, eos_token_ids=0, add_bos_token=0, unknown_token_id=0), "general.name"]


@pytest.mark.slow
@given(st.sampled_from(KINDS), st.sampled_from(NAMES), SCALARS | st.lists(SCALARS, max_size=4))
def test_any_value_of_any_key_gives_a_tokenizer_or_one_line(kind, key, value):
    try:
        tokenizer = load(kind() | {key: value})
    except LoadError as error:
        assert "\n" not in str(error)
    else:
        assert all(token < tokenizer.vocab_size for token in tokenizer.encode("the 🦙"))
