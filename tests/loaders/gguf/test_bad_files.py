"""Each kind of bad file gets one line that names the cause, with no large allocation."""

import os
import struct

import numpy as np
import pytest

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.sources.gguf.header import read_header
from tests.gguf_writer import encode, tiny_llama
from tests.loaders.gguf.damage import array, container, entry, key, refusal, string

ONE = struct.pack("<I", 1)
BYTES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "GGML format that came before": b"tjgg" + bytes(99),
    "starts with b'Entry not found'": b"Entry not found",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "version 1;": container(version=1),
    "version 4;": container(version=4),
    "cannot hold 18,446,744,073,709,551,615 tensors": container(counts=(2**64 - 1, 0)),
    "cannot hold 1,000 keys": container(counts=(0, 1000)),
    "cannot hold the 4,294,967,296 items of a": container([array("a", 6, 2**32)]),
    "cannot hold the 2 items of a": container([array("a", 8, 2, struct.pack("<Q", 2**64 - 1))]),
    "cannot hold a;": container([key("a", 8, struct.pack("<Q", 2**40))]),
    "a is an array of arrays": container([array("a", 9, 1)]),
    "a?b has the unknown value type 13": container([key("a\nb", 13, b"")]),
    "the key a twice": container([key("a", 4, ONE)] * 2),
    "name of key 1 takes 2,000 bytes": container([key("a" * 2000, 4, ONE)]),
    "alignment is not a power of two": container([key("general.alignment", 4, struct.pack("<I", 48))]),
    "general.alignment is not": container([key("general.alignment", 8, string("32"))]),
    "the tensor t twice": container([], [entry("t"), entry("t", offset=128)]),
    "t has 5 dimensions": container([], [entry("t", [1] * 5)]),
    "t has the shape [-1, 32]": container([], [entry("t", [32, -1])]),
    "t has the shape [0]": container([], [entry("t", [0])]),
    "is truncated: it has": container([], [entry("t", [2**62] * 4)]),
    "rows of 32, which are not whole Q4_K blocks of 256": container([], [entry("t", [32, 8], 12)]),
    "t is not aligned to 32 bytes": container([], [entry("t", offset=4)]),
    "the tensors t and u overlap": container([], [entry("u", offset=96), entry("t")]),
    "t has the type FP8": container([], [entry("t", type_id=43)]),
    "t has the type Q4_0_4_4": container([], [entry("t", type_id=31)]),
    "type 144, one of ik_llama.cpp's own": container([], [entry("t", type_id=144)]),
    "t has the unknown type 4000": container([], [entry("t", type_id=4000)]),
}


@pytest.mark.parametrize("cause", BYTES)
def test_a_bad_container(path, cause):
    path.write_bytes(BYTES[cause])
    assert cause in refusal(path)


LARGE = {
    "1,000,000 keys, and the limit is 16,384": container(counts=(0, 10**6)),
    "1,000,000 tensors, and the limit is 32,768": container(counts=(10**6, 0)),
    "its arrays pass 4,000,000 items": container([array("a", 8, 5 * 10**6)]),
    "its header passes 64 MiB": container([key("a", 8, struct.pack("<Q", 2**30))]),
}


@pytest.mark.parametrize("cause", LARGE)
def test_a_count_past_its_limit_in_a_file_that_could_hold_it(path, cause):
    path.write_bytes(LARGE[cause])
    os.truncate(path, 2**31)  # sparse
    assert cause in refusal(path)


def test_a_long_string_is_not_read_until_it_is_asked_for(path):
    path.write_bytes(container([key("a", 8, struct.pack("<Q", 2**25))], counts=(0, 3)))
    os.truncate(path, 2**26)
    assert 'the key "" twice' in refusal(path)


def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    assert "is not a file" in refusal(path, read_header)


def test_a_file_that_is_cut_at_any_point(contents, path):
    contents.metadata["tokenizer.ggml.tokens"] = ["a", "bc"]
    del contents.metadata["tokenizer.ggml.scores"], contents.metadata["tokenizer.ggml.token_type"]
    contents.tensors = dict(list(contents.tensors.items())[:2])
    data_start = read_header(contents.write(path)).tensors["token_embd.weight"].offset
    for size in [path.stat().st_size - 1, *range(data_start + 1, 0, -7)]:
        os.truncate(path, size)
        assert "truncated" in refusal(path)


def test_a_file_that_is_cut_after_it_was_opened(contents, path):
    checkpoint = open_native_checkpoint(contents.write(path))
    os.truncate(path, 2000)
    assert "truncated" in refusal(path, lambda _: checkpoint.layer(0))
    assert "truncated" in refusal(path, lambda _: checkpoint.source.tokenizer())


@pytest.fixture
def shards(contents, path):
    contents.write(path, shards=3)
    return sorted(path.parent.iterdir())


@pytest.mark.parametrize(("lost", "given"), [(0, 2), (1, 0), (2, 1)])
def test_a_missing_shard(shards, lost, given):
    shards[lost].unlink()
    assert f"{shards[lost].name} is missing: it is shard {lost + 1} of 3" in refusal(shards[given])


def test_a_truncated_shard(shards):
    os.truncate(shards[2], 5000)
    assert f"{shards[2].name} is truncated" in refusal(shards[0])


def test_a_shard_under_anothers_number(shards):
    shards[1].write_bytes(shards[2].read_bytes())
    assert f"{shards[1].name} is misnamed: it holds shard 3 of 3" in refusal(shards[0])


@pytest.mark.parametrize("name", ["model.gguf", "model-00001-of-00002.gguf"])
def test_a_shard_that_was_renamed(shards, name):
    assert "is shard 1 of 3, but its name does not say so" in refusal(
        shards[0].rename(shards[0].with_name(name))
    )


@pytest.mark.parametrize(
    ("layers", "count", "turned", "cause"),
    [(2, 4, 0, "file 2 of 4, not 2 of 3"), (3, 3, 0, "a model of 30 tensors"), (2, 3, 20, "has its tensor")],
)
def test_a_shard_of_another_split(shards, tmp_path, layers, count, turned, cause):
    other = tiny_llama(width=32, layers=layers)
    items = list(other.tensors.items())
    other.tensors = dict(items[turned:] + items[:turned])
    other.write(tmp_path / "other.gguf", count)
    (tmp_path / f"other-00002-of-0000{count}.gguf").replace(shards[1])
    message = refusal(shards[0])
    assert f"{shards[1].name} belongs to another split" in message
    assert cause in message


KEYS = [
    ("general.architecture", "mamba", "architecture mamba, which halfbyte does not run"),
    ("general.architecture", 7, "no general.architecture"),
    ("general.architecture", "clip", "a projector (mmproj)"),
    ("general.type", "adapter", "a LoRA adapter"),
    ("general.type", "imatrix", "an importance matrix"),
    ("prism.hadamard.version", 1, "prism.hadamard.version: its weights are rotated"),
    ("llama.expert_count", 8, "has no llama.expert_used_count"),
    ("llama.expert_count", 5000, "llama.expert_count is 5000, but should be a whole number from 1 to 4,096"),
    ("llama.attention.causal", False, "llama.attention.causal is False"),
    ("llama.pooling_type", 3, "embedding and reranking"),
    ("llama.nextn_predict_layers", 1, "llama.nextn_predict_layers is 1, a setting that halfbyte does not"),
    ("llama.block_count", None, "has no llama.block_count"),
    ("llama.block_count", "2", "llama.block_count is '2', but should be a whole number"),
    ("llama.block_count", 2**31, "from 1 to 4,096"),
    ("llama.block_count", 4096, "no tensor blk.2.attn_norm.weight"),
    ("llama.block_count", 1, "the tensor blk.1.attn_norm.weight, for which halfbyte has no place"),
    ("llama.context_length", -1, "llama.context_length is -1"),
    ("llama.feed_forward_length", [32, 64], "the same in every layer"),
    ("llama.feed_forward_length", [32] * 5000, "lists more than 4,096 values"),
    ("llama.feed_forward_length", 2**27, "blk.0.ffn_gate.weight has the shape [32, 32]"),
    ("llama.attention.head_count", 0, "llama.attention.head_count is 0"),
    ("llama.attention.head_count", 6, "a divisor of the width"),
    ("llama.attention.head_count_kv", 3, "a divisor of the 4 heads"),
    ("llama.attention.value_length", 4, "the keys' length, 8"),
    ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
    ("llama.rope.dimension_count", 4, "the size of a head, 8"),
    ("llama.rope.freq_base", 0.0, "llama.rope.freq_base is 0.0"),
    ("llama.rope.scaling.type", "longrope", "llama.rope.scaling.type is 'longrope'"),
    ("llama.rope.scaling.factor", -2.0, "llama.rope.scaling.factor is -2.0"),
    ("llama.rope.scaling.attn_factor", 2.0, "llama.rope.scaling.attn_factor is 2.0"),
    ("llama.attention.sliding_window_pattern", [True, False, True], "for each of 2 layers"),
]


@pytest.mark.parametrize(("name", "value", "cause"), KEYS, ids=[cause for _, _, cause in KEYS])
def test_a_bad_key(contents, path, name, value, cause):
    contents.metadata = {
        key: one for key, one in (contents.metadata | {name: value}).items() if one is not None
    }
    assert cause in refusal(contents.write(path))


ONES = np.ones(32, np.float32)
TENSORS = [
    ("token_embd.weight", None, "no tensor token_embd.weight"),
    ("blk.1.attn_v.weight", None, "no tensor blk.1.attn_v.weight"),
    ("blk.1.attn_q.bias", ONES, "no tensor blk.0.attn_q.bias"),
    ("blk.0.attn_norm.bias", ONES, "the tensor blk.0.attn_norm.bias"),
    ("blk.0.attn_sinks.weight", ONES, "the tensor blk.0.attn_sinks.weight"),
    ("cls.output.weight", ONES, "the tensor cls.output.weight"),
    ("token_embd.scale", ONES[:1], "the tensor token_embd.scale"),
    ("output.scale", ONES, "output.scale has the shape [32]"),
    ("output.weight", np.ones((3, 32), np.float16), "output.weight has the shape [3, 32]"),
    ("output_norm.weight", encode(ONES, "Q8_0"), "output_norm.weight is Q8_0"),
    ("rope_freqs.weight", ONES, "rope_freqs.weight has the shape [32]"),
    ("rope_freqs.weight", 0 * ONES[:4], "rope_freqs.weight are not all positive"),
]


@pytest.mark.parametrize(("name", "value", "cause"), TENSORS, ids=[cause for _, _, cause in TENSORS])
def test_a_bad_tensor(contents, path, name, value, cause):
    contents.tensors = {
        key: one for key, one in (contents.tensors | {name: value}).items() if one is not None
    }
    assert cause in refusal(contents.write(path))


def test_a_vocabulary_alone(contents, path):
    contents.tensors = {}
    assert "a vocabulary with no weights" in refusal(contents.write(path))


@pytest.mark.parametrize("module", ["blk.0.attn_q", "blk.0.ffn_norm"])
def test_values_that_are_not_numbers_are_named_as_the_file_names_them(contents, path, module):
    shape = (32, 32) if "attn" in module else (32,)
    contents.tensors[f"{module}.weight"] = np.full(shape, np.nan, np.float32)
    assert module in refusal(contents.write(path), lambda _: open_native_checkpoint(path).layer(0))
