"""A folder's tokenizer, written as a GGUF's keys and read back by halfbyte and by llama.cpp."""

import json
import subprocess

import gguf
import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from benchmarks.peer import source_folder
from benchmarks.programs import CACHE
from halfbyte.loaders.config import Config
from halfbyte.loaders.sources.folder import FolderSource
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.sources.weight_files import WeightFiles
from halfbyte.loaders.tokenizer.gguf import gguf_tokenizer, save_gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.backend import splitter
from halfbyte.loaders.tokenizer.gguf.matching import rules_that_split_as
from halfbyte.loaders.tokenizer.gguf.rules import RULES
from halfbyte.modules.convert.gguf.vocabulary import add_vocabulary
from halfbyte.modules.convert.output import ConvertError
from tests.loaders.gguf_tokenizer.test_llama_cpp import SEPARATOR, vocabularies  # noqa: F401
from tests.tiny_models import CHATML, CORPUS, VOCAB_SIZE, edit_json, train_sentencepiece, write_tokenizer

ROWS = VOCAB_SIZE + 16
TEXTS = [*CORPUS, "  two\n\n\tlines 12345 ", "<s>a</s> b", "<|im_start|>user\nIt's \U0001f999<|im_end|>\n"]
GEMMA4_ADDED = ("<|turn>", "<|tool_call>")
TOKENIZE = source_folder(CACHE) / "build-native/bin/llama-tokenize"

# The patterns as the models' own tokenizer.json files have them.
SUFFIX, LEAD, BLANKS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
PATTERNS = {
    "llama-bpe": rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}",
    "qwen2": rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{BLANKS}",
    "qwen35": rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}",
    "gpt-4o": rf"{LEAD}{UPPER}*{LOWER}+{SUFFIX}?|{LEAD}{UPPER}+{LOWER}*{SUFFIX}?|\p{{N}}{{1,3}}"
    rf"|{SIGNS}[\r\n/]*|{BLANKS}",
    "tekken": rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SIGNS}[\r\n/]*|{BLANKS}",
}


def split_by(pattern):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


def change(folder, **parts):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.save(str(folder / "tokenizer.json"))
    return folder


def source_of(folder, **config):
    return FolderSource(folder, Config("config.json", config), WeightFiles(folder, "model", ".bin", ("a",)))


def write(folder, rows=ROWS, architecture="llama", name="tiny", **config):
    path = folder / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(name)
    add_vocabulary(writer, source_of(folder, **config), rows)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def key(path, name):
    return read_header(path).metadata.get(f"tokenizer.ggml.{name}")


def read(path):
    return gguf_tokenizer(read_header(path).metadata, path)


def gemma_like(folder):
    write_tokenizer(folder, "sentencepiece")
    runs = ["\u2581" * length for length in (2, 3, 4)]
    model = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=[*runs, "\n\n", "<b>"])
    (folder / "tokenizer.model").write_bytes(model)
    return folder


KINDS = {
    "bpe": write_tokenizer,
    "sentencepiece": lambda folder: write_tokenizer(folder, "sentencepiece"),
    "gemma": gemma_like,
    "qwen": lambda folder: change(
        write_tokenizer(folder), pre_tokenizer=split_by(PATTERNS["qwen2"]), normalizer=normalizers.NFC()
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_tokenizes_as_the_folder(tmp_path, kind, caplog):
    path = write(KINDS[kind](tmp_path))
    original, written = source_of(tmp_path).tokenizer(), read(path)
    for text in [*TEXTS, "cafe\u0301"]:
        assert written.encode(text) == original.encode(text)
        assert written.decode(written.encode(text)) == original.decode(original.encode(text))
    assert written.eos_ids >= original.eos_ids
    assert len(set(key(path, "tokens"))) == len(key(path, "token_type")) == ROWS
    assert key(path, "token_type")[-1] == gguf.TokenType.UNUSED
    assert all(record.levelname == "INFO" for record in caplog.records)


@pytest.mark.slow
@pytest.mark.skipif(not TOKENIZE.exists(), reason="needs llama-tokenize, which benchmarks.quality builds")
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_tokenizes_as_the_folder(tmp_path, kind):
    text = "".join(TEXTS)  # its BPE ignores the key for NFC, so no accent is apart from its letter
    command = [TOKENIZE, "-m", write(KINDS[kind](tmp_path)), "--stdin", "--ids", "--no-escape"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert json.loads(output) == source_of(tmp_path).tokenizer().encode(text)


def test_runs_of_spaces_are_cut_as_sentencepiece_cuts_them(tmp_path):
    written = read(write(gemma_like(tmp_path)))
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in ("a  b", "a   the\n\n    <b> c"):
        assert written.encode(text, add_bos=False) == original.encode(text)


def test_gemma_4_gets_merges_and_shows_the_marks_of_its_calls(tmp_path):
    count = source_of(gemma_like(tmp_path)).tokenizer().vocab_size
    added = {count + index: {"content": text, "special": True} for index, text in enumerate(GEMMA4_ADDED)}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    path = write(tmp_path, architecture="gemma4")
    assert (key(path, "model"), key(path, "scores")) == ("gemma4", None)
    assert key(path, "token_type")[count : count + 2] == [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED]
    text = "".join([*CORPUS, *GEMMA4_ADDED])
    assert read(path).encode(text) == source_of(tmp_path).tokenizer().encode(text)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_rule_is_known_by_how_it_splits(name):
    assert next(rules_that_split_as(split_by(PATTERNS[name]))) == name


def test_digits_before_gpt2s_rule_are_smollms(tmp_path):
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    assert key(write(write_tokenizer(tmp_path)), "pre") == "gpt-2"
    assert key(write(change(tmp_path, pre_tokenizer=pre_tokenizers.Sequence(steps))), "pre") == "smollm"


@pytest.mark.slow
def test_the_probes_tell_the_rules_apart():
    rules = {rule.patterns: rule for name, rule in RULES.items() if rule.byte_level and name != "default"}
    alike = {
        frozenset(found.values())
        for rule in rules.values()
        if len(found := {RULES[name].patterns: name for name in rules_that_split_as(splitter(rule))}) != 1
    }
    assert alike == {frozenset({"bailingmoe", "stablelm2"})}  # two spellings of one rule


@pytest.mark.parametrize(("ignore_merges", "name"), [(True, "llama-bpe"), (False, "dbrx")])
def test_a_word_that_no_merges_make_decides_between_rules(tmp_path, ignore_merges, name):
    change(write_tokenizer(tmp_path), pre_tokenizer=split_by(PATTERNS["llama-bpe"]))
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    vocab = model["vocab"] | {"zzqq": len(model["vocab"])}
    edit_json(tmp_path / "tokenizer.json", model=model | {"vocab": vocab, "ignore_merges": ignore_merges})
    path = write(tmp_path)
    assert key(path, "pre") == name
    assert (read(path).encode("zzqq", add_bos=False) == [vocab["zzqq"]]) == ignore_merges


def test_every_stop_token_is_kept_and_a_fourth_is_warned_of(tmp_path, caplog):
    path = write(write_tokenizer(tmp_path), eos_token_id=[2, 4, 30, 31])
    assert [key(path, f"{name}_token_id") for name in ("eos", "eot", "eom")] == [2, 30, 31]
    assert read(path).eos_ids == {2, 4, 30, 31}
    assert all(record.levelname == "INFO" for record in caplog.records)
    assert read(write(tmp_path, eos_token_id=[2, 30, 31, 32])).eos_ids >= {2, 30, 31, 32}
    assert "will not stop at" in caplog.text


def test_a_model_without_a_bos_takes_its_configs_and_does_not_add_it(tmp_path):
    edit_json(write_tokenizer(tmp_path) / "tokenizer_config.json", bos_token=None)
    path = write(tmp_path, bos_token_id=3)
    assert (key(path, "bos_token_id"), key(path, "add_bos_token")) == (3, False)


def test_templates_keep_their_names(tmp_path):
    templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools }}"}]
    metadata = read_header(write(write_tokenizer(tmp_path, chat_template=templates))).metadata
    assert metadata["tokenizer.chat_template"] == CHATML
    assert metadata["tokenizer.chat_template.tool_use"] == "{{ tools }}"


def test_added_tokens_without_a_row_are_left_out_and_padding_repeats_none(tmp_path):
    count = source_of(write_tokenizer(tmp_path)).tokenizer().vocab_size
    added = {f"[PAD{count + 2}]": count, "<picture>": count + 1}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    assert len(set(key(write(tmp_path, count + 3), "tokens"))) == count + 3
    assert "<picture>" not in key(write(tmp_path, count + 1), "tokens")
    with pytest.raises(ConvertError, match=f"{count} tokens, and the embedding only 300 rows"):
        write(tmp_path, 300)


def test_a_space_that_only_starts_a_text_is_warned_of(tmp_path, caplog):
    edit_json(write_tokenizer(tmp_path, "sentencepiece") / "tokenizer_config.json", legacy=False)
    assert key(write(tmp_path), "add_space_prefix") is True
    assert "will get other tokens" in caplog.text


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"pre_tokenizer": split_by(r"\p{N}{2}|\S+")}, "no rule that splits text as"),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "no rule that splits text as"),
        ({"normalizer": normalizers.NFKC()}, "no normalizer like .*NFKC"),
        ({"pre_tokenizer": pre_tokenizers.Whitespace()}, "no tokens for bytes"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(tmp_path, parts, cause):
    with pytest.raises(ConvertError, match=cause):
        write(change(write_tokenizer(tmp_path), **parts))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "unigram"}, "it is Unigram"),
        ({"byte_fallback": False}, "no tokens for bytes"),
        ({"remove_extra_whitespaces": True}, "would give other tokens"),
    ],
)
def test_a_sentencepiece_model_that_it_cannot_follow_is_refused(tmp_path, settings, cause):
    write_tokenizer(tmp_path, "sentencepiece")
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**settings))
    with pytest.raises(ConvertError, match=cause):
        write(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "starcoder"])
def test_a_real_vocabulary_comes_back_from_a_folder(tmp_path, vocabularies, name):  # noqa: F811
    original = vocabularies / f"ggml-vocab-{name}.gguf"
    header = read_header(original)
    save_gguf_tokenizer(header.metadata, original, tmp_path)
    path = write(tmp_path, len(key(original, "tokens")), header.architecture, header.metadata["general.name"])
    written = read(path)
    texts = original.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, original.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert written.encode(text, add_bos=False) == [int(word) for word in line.split()], text
    assert key(path, "tokens") == key(original, "tokens")
    assert written.eos_ids == read(original).eos_ids
    assert path.stat().st_size <= original.stat().st_size
