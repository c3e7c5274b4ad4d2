"""Mutations of valid files: each opens and can be read, or gets a LoadError of one line."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import read_header
from tests.gguf_writer import Contents, tiny_llama
from tests.loaders.gguf.damage import check_message

EXAMPLES = 150
EDGES = [0, 1, 2, 3, 7, 8, 9, 12, 16, 31, 32, 64, 255, 4096, 2**16, 2**27, 2**31 - 1, 2**32 - 1]
KEYS = sorted(
    value.replace("{arch}", "llama")
    for group in (gguf.Keys.LLM, gguf.Keys.Attention, gguf.Keys.Rope, gguf.Keys.Split)
    for name, value in vars(group).items()
    if name.isupper() and isinstance(value, str)
)
SCALARS = [
    st.sampled_from(EDGES),
    st.integers(-3, -1),
    st.floats(width=32),
    st.booleans(),
    st.sampled_from(["", "yarn", "linear", "none", "llama", "qwen3", "gpt2", "a\nb", "9" * 999]),
]
VALUES = st.one_of(*SCALARS, *(st.lists(scalar, min_size=1, max_size=3) for scalar in SCALARS[1:]))


def small_model():
    """Its vocabulary is cut short, so that most of its header is structure."""
    contents = tiny_llama({"attn_q": "Q4_0", "token_embd": "Q8_0", "ffn": "IQ4_NL"}, width=32)
    for key, value in contents.metadata.items():
        if isinstance(value, list):
            contents.metadata[key] = value[:6]
    contents.tensors["rope_freqs.weight"] = np.ones(4, np.float32)
    return contents


MODEL = small_model()


def open_or_refuse(path):
    try:
        checkpoint = open_native_checkpoint(path)
        assert checkpoint.inputs() and checkpoint.layer(0) and checkpoint.outputs()
        checkpoint.source.tokenizer()
    except LoadError as error:
        check_message(error, path.parent)
    else:
        rotary = checkpoint.spec.layers[0].mixer.rotary
        assert np.isfinite([*rotary.frequencies, rotary.magnitude]).all()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_changed_bytes(folder, shards):
    first = MODEL.write(folder / f"bytes{shards}.gguf", shards)
    files = {path: path.read_bytes() for path in sorted(folder.glob(f"bytes{shards}*"))}
    ends = {path: min(entry.offset for entry in read_header(path).tensors.values()) for path in files}
    words = st.sampled_from([*EDGES, 2**63 - 1, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack)
    patches = st.one_of(st.binary(min_size=1, max_size=2), words, words.map(lambda word: word[:4]))

    @settings(max_examples=EXAMPLES)
    @given(st.sampled_from(list(files)), st.lists(patches, min_size=1, max_size=3), st.integers(0, 2**32))
    def check(path, patches, seed):
        data, random = bytearray(files[path]), np.random.default_rng(seed)
        for patch in patches:
            start = random.integers(ends[path] if random.random() < 0.9 else len(data))
            data[start : start + (len(patch) if random.random() < 0.9 else random.integers(9))] = patch
        path.write_bytes(data)
        open_or_refuse(first)
        path.write_bytes(files[path])

    check()


@settings(max_examples=EXAMPLES)
@given(
    st.dictionaries(
        st.one_of(st.sampled_from(list(MODEL.metadata)), st.sampled_from([k for k in KEYS if "rope" in k]))
        | st.sampled_from(KEYS),
        st.none() | VALUES,
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([{}, {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}]),
)
def test_changed_keys(folder, changes, scaling):
    metadata = {
        key: value for key, value in (MODEL.metadata | scaling | changes).items() if value is not None
    }
    tensors = {name: one for name, one in MODEL.tensors.items() if not (scaling and "rope" in name)}
    open_or_refuse(Contents(metadata, tensors).write(folder / "keys.gguf"))


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(
    st.dictionaries(
        st.tuples(
            st.sampled_from([*(name.removesuffix(".weight") for name in MODEL.tensors), "blk.0.attn_qkv"]),
            st.sampled_from([".weight", ".bias", ".scale"]),
        ).map("".join),
        st.none()
        | st.sampled_from(list(MODEL.tensors.values()))
        | st.builds(
            np.full,
            st.lists(st.sampled_from([1, 4, 16, 32, 64]), min_size=1, max_size=3),
            st.sampled_from([0.0, 1.0, 6e4, np.inf, np.nan]),
            st.sampled_from([np.float16, np.float32]),
        ),
        min_size=1,
        max_size=2,
    )
)
def test_changed_tensors(folder, changes):
    tensors = {name: tensor for name, tensor in (MODEL.tensors | changes).items() if tensor is not None}
    open_or_refuse(Contents(MODEL.metadata, tensors).write(folder / "tensors.gguf"))
