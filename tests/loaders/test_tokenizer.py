"""Tokenizers, against the sentencepiece and tokenizers libraries."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.errors import ChatTemplateError, LoadError
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from tests.shared import shared_path
from tests.tiny_models import BOS_ID, CHATML, CORPUS, EOS_ID, edit_json, train_sentencepiece, write_tokenizer

TEXTS = st.lists(st.sampled_from([*CORPUS[0].split(), " ", " ", "\n", "遐", "🙂", "é", "\0", " ,"])).map(
    "".join
)
quickly = settings(max_examples=60, deadline=None, derandomize=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=["bpe", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    return load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param, CHATML))


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def with_sentencepiece(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    (folder / "tokenizer.model").write_bytes(proto := train_sentencepiece(model_type=request.param))
    return load_tokenizer(folder), sentencepiece.SentencePieceProcessor(model_proto=proto)


@quickly
@given(text=TEXTS)
def test_text_survives_and_token_bytes_spell_it(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids, skip_special=True) == tokenizer.backend.decode(ids) == text
    assert b"".join(map(tokenizer.token_bytes, ids[1:])) in (text.encode(), b" " + text.encode())


@quickly
@given(text=TEXTS)
def test_a_lone_tokenizer_model_encodes_as_sentencepiece_does(with_sentencepiece, text):
    ours, theirs = with_sentencepiece
    assert ours.encode(text) == theirs.encode(text, add_bos=True)


def test_every_byte_has_a_token(tokenizer):
    spelled = set(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
    assert spelled >= {bytes([byte]) for byte in range(256)}
    assert {tokenizer.token_bytes(token_id) for token_id in (-1, tokenizer.vocab_size, 2**40)} == {b""}


@pytest.mark.parametrize("text", ["", "Hello", "<s>Hello", "<s><s>Hello"])
def test_exactly_one_bos(tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids[0] == BOS_ID and ids.count(BOS_ID) == 1


def test_no_bos_unless_wanted_and_used(tokenizer, tmp_path):
    assert BOS_ID not in tokenizer.encode("Hello", add_bos=False)
    edit_json(write_tokenizer(tmp_path) / "tokenizer_config.json", add_bos_token=False)
    assert BOS_ID not in load_tokenizer(tmp_path).encode("Hello")


def test_special_tokens_show_unless_skipped(tokenizer):
    ids = tokenizer.encode("dog</s>")
    assert ids[-1] == EOS_ID and {BOS_ID, EOS_ID} <= tokenizer.special_ids
    assert tokenizer.decode(ids[1:]) == "dog</s>"


def test_half_a_character_is_replaced(tokenizer):
    assert tokenizer.encode("a\ud83d") == tokenizer.encode("a\ufffd")


def test_eos_ids_come_from_all_three_places(tmp_path):
    edit_json(write_tokenizer(tmp_path) / "config.json", eos_token_id=7)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[4, 9])
    assert load_tokenizer(tmp_path).eos_ids == {EOS_ID, 4, 7, 9}


def test_a_model_with_towers_names_its_eos_in_its_decoders_config(tmp_path):
    edit_json(write_tokenizer(tmp_path) / "config.json", text_config={"eos_token_id": 7})
    assert load_tokenizer(tmp_path).eos_ids == {EOS_ID, 7}


def test_added_tokens_and_saved_truncation(tmp_path):
    saved = tokenizers.Tokenizer.from_file(path := str(write_tokenizer(tmp_path) / "tokenizer.json"))
    saved.enable_truncation(3)
    saved.save(path)
    new_id = saved.get_vocab_size()
    edit_json(tmp_path / "added_tokens.json", **{"é!": new_id})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("é!" * 5) == [BOS_ID, *[new_id] * 5]
    assert tokenizer.token_bytes(new_id) == "é!".encode()


def test_march_2023_llama_uses_sentencepieces_own_ids():
    tokenizer = load_tokenizer(shared_path("checkpoints/llama-legacy"))
    assert (tokenizer.bos_id, tokenizer.eos_ids, tokenizer.encode("")) == (1, {2}, [1])


def test_an_early_tokenizer_json_matches_eos_in_mid_word():
    assert load_tokenizer(shared_path("checkpoints/llama-qzeros")).encode("a</s>b").count(2) == 1


def test_opt_starts_with_its_eos():
    tokenizer = load_tokenizer(shared_path("checkpoints/opt-legacy"))
    assert (tokenizer.encode("</s>"), tokenizer.encode(""), tokenizer.eos_ids) == ([2], [2], {2})


def test_vocab_and_merges_equal_tokenizer_json(tmp_path):
    folder = shared_path("checkpoints/gptj-autogptq")
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(folder / name, tmp_path)
    text = " ".join(CORPUS) + " 遐"
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert load_tokenizer(tmp_path).encode(text) == expected


def test_a_missing_or_cut_tokenizer(tmp_path):
    with pytest.raises(LoadError, match="has no tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece()[:900])
    with pytest.raises(LoadError, match="truncated"):
        load_tokenizer(tmp_path)


def test_render_chat(tokenizer):
    turn = "<s><|im_start|>user\nHello<|im_end|>\n"
    assert tokenizer.render_chat(HELLO) == turn + "<|im_start|>assistant\n"
    assert tokenizer.render_chat(HELLO, add_generation_prompt=False) == turn
    assert tokenizer.render_chat(HELLO, chat_template="{{ mood }}{{ eos_token }}", mood="calm") == "calm</s>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if", "failed"),
    ],
)
def test_a_template_that_fails(tokenizer, template, message):
    with pytest.raises(ChatTemplateError, match=message):
        tokenizer.render_chat(HELLO, chat_template=template)


def test_each_place_for_a_template(tmp_path):
    assert load_tokenizer(write_tokenizer(tmp_path)).chat_template is None
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "a"}))
    assert load_tokenizer(tmp_path).chat_template == "a"
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "b"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert load_tokenizer(tmp_path).chat_template == "b"
    (tmp_path / "chat_template.jinja").write_text("c")
    assert load_tokenizer(tmp_path).chat_template == "c"
