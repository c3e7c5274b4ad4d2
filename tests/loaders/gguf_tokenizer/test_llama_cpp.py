"""Real vocabularies, against the ids that llama.cpp's source has for its test texts."""

import os

import pytest

from benchmarks.peer import source_folder
from benchmarks.programs import CACHE
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.tokenizer.gguf import gguf_tokenizer

pytestmark = pytest.mark.slow

SEPARATOR = "\n__ggml_vocab_test__\n"
DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"
STOPS = {
    "command-r": {"<|END_OF_TURN_TOKEN|>", "<PAD>"},
    "deepseek-coder": {DEEPSEEK_END},
    "deepseek-llm": {DEEPSEEK_END},
    "falcon": {"<|endoftext|>"},
    "gemma-4": {"<eos>", "<turn|>", "<|tool_response>"},
    "gpt-2": {"<|endoftext|>"},
    "llama-bpe": {"<|end_of_text|>", "<|eot_id|>"},
    "llama-spm": {"</s>"},
    "mpt": {"<|endoftext|>"},
    "phi-3": {"</s>", "<|endoftext|>", "<|end|>"},
    "qwen2": {"<|endoftext|>", "<|im_end|>"},
    "qwen35": {"<|endoftext|>", "<|im_end|>"},
    "refact": {"<|endoftext|>", "<fim_pad>", "<reponame>"},
    "starcoder": {"<|endoftext|>", "<fim_pad>"},
}
REFUSED = {"bert-bge": "bert", "nomic-bert-moe": "t5"}


@pytest.fixture
def vocabularies():
    folder = source_folder(CACHE) / "models"
    if not folder.exists():
        outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        outcome("needs llama.cpp's source; run `python -m benchmarks.peer`")
    return folder


@pytest.mark.parametrize("name", STOPS)
def test_ids_equal_llama_cpps_and_decode_to_the_text(vocabularies, name):
    path = vocabularies / f"ggml-vocab-{name}.gguf"
    # llama.cpp composes accents only if the file says so.
    tokenizer = gguf_tokenizer({"tokenizer.ggml.normalizer.nfc": False, **read_header(path).metadata}, path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text, add_bos=False) == ids, text
        assert tokenizer.decode(ids) == text
    assert {tokenizer.decode([token]) for token in tokenizer.eos_ids} == STOPS[name]


@pytest.mark.parametrize(("name", "kind"), REFUSED.items())
def test_an_encoders_vocabulary_is_refused_by_its_kind(vocabularies, name, kind):
    path = vocabularies / f"ggml-vocab-{name}.gguf"
    with pytest.raises(LoadError, match=f"kind of tokenizer '{kind}'"):
        gguf_tokenizer(read_header(path).metadata, path)


def test_no_test_file_is_left_out(vocabularies):
    names = {path.name[len("ggml-vocab-") : -len(".gguf.inp")] for path in vocabularies.glob("*.gguf.inp")}
    assert names - REFUSED.keys() == STOPS.keys()
