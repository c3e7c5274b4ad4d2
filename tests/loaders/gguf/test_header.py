"""The container, against the `gguf` package's writer and reader."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.ggml_types import FILE_TYPES, GGML_TYPES
from halfbyte.loaders.sources.gguf import cursor
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.sources.gguf.shards import is_gguf, model_stem, read_shards, shard_names
from tests.gguf_writer import Contents, tiny_llama
from tests.loaders.gguf.damage import array, container, string

VALUES = {
    **{GGUFValueType[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{GGUFValueType[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{GGUFValueType[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    GGUFValueType.BOOL: st.booleans(),
    GGUFValueType.STRING: st.text("a \n▁🦞"),
}


@st.composite
def typed_values(draw):
    kind = draw(st.sampled_from([*VALUES, *[GGUFValueType.STRING] * 6]))
    if draw(st.booleans()):
        return GGUFValue(draw(st.lists(VALUES[kind], min_size=1)), GGUFValueType.ARRAY, kind)
    return GGUFValue(draw(VALUES[kind]), kind)


@settings(max_examples=60)
@given(values=st.lists(typed_values()), window=st.integers(1, 100))
def test_every_value_is_read_back_wherever_the_window_ends(tmp_path_factory, values, window):
    metadata = {f"key.{index}": value for index, value in enumerate(values)}
    path = Contents(metadata, {}).write(tmp_path_factory.getbasetemp() / "values.gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cursor, "WINDOW_BYTES", window)
        patch.setattr("halfbyte.loaders.sources.gguf.metadata.LONG_STRING_BYTES", 12)
        assert dict(read_header(path).metadata) == {key: value.value for key, value in metadata.items()}


def test_tensors_lie_where_the_package_finds_them(path):
    contents = tiny_llama({"attn_q": "Q4_0", "attn_k": "BF16", "ffn": "Q8_0"}, width=32)
    contents.tensors["cube"] = np.zeros((2, 3, 5), np.float32)
    contents.metadata = {"general.architecture": "llama"}
    ours = read_header(contents.write(path)).tensors
    assert {name: (one.shape, one.type.name, one.offset, one.nbytes) for name, one in ours.items()} == {
        one.name: (tuple(one.shape[::-1]), one.tensor_type.name, one.data_offset, one.n_bytes)
        for one in gguf.GGUFReader(path).tensors
    }


def test_the_stated_alignment_places_the_data(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(4096)
    writer.add_tensor("first", np.ones(3, np.float32))
    writer.add_tensor("second", np.ones(3, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert [entry.offset for entry in read_header(path).tensors.values()] == [4096, 8192]


def test_types_have_the_packages_names_and_sizes():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if ours := GGML_TYPES.get(kind.value):
            assert (ours.name, ours.block_values, ours.block_bytes) == (kind.name, *sizes)
    for kind in set(gguf.LlamaFileType) - {gguf.LlamaFileType.GUESSED}:
        assert FILE_TYPES[kind.value] == kind.name.partition("_")[2]


def test_version_2_an_empty_array_and_bytes_that_are_not_utf8(path):
    path.write_bytes(container([array("none", 8, 0), array("odd", 8, 1, string(b"a\xff"))], version=2))
    assert dict(read_header(path).metadata) == {"none": [], "odd": ["a\ufffd"]}


def test_a_listing_reads_no_array(path):
    contents = tiny_llama("Q8_0", width=32)
    header = read_header(contents.write(path))
    path.unlink()
    assert (header.architecture, header.file_type, header.context_length) == ("llama", "Q8_0", 512)
    assert header.kind == "model"
    key = "tokenizer.ggml.tokens"
    assert key in header.metadata
    assert header.metadata.array_length(key) == len(contents.metadata[key])


def test_checking_a_file_imports_no_torch():
    code = "import sys, halfbyte.loaders.sources.gguf.model; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "stem", "names"),
    [
        ("a.b-Q4_K_M.GGUF", "a.b-Q4_K_M", None),
        ("sha256-00ff", "sha256-00ff", None),
        ("q/a-00002-OF-00002.GGUF", "q/a", ["q/a-00001-OF-00002.GGUF", "q/a-00002-OF-00002.GGUF"]),
        ("a-00003-of-00002.gguf", "a", None),
    ],
)
def test_names(name, stem, names):
    assert model_stem(name) == stem
    assert shard_names(name) == (names or [name])


def test_a_gguf_is_known_by_its_suffix_or_its_first_bytes(tmp_path):
    files = {"blob": b"GGUF....", "page.GGUF": b"<html>", "model.bin": b"PK", "empty": b""}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "folder.gguf").mkdir()
    assert {path.name for path in tmp_path.iterdir() if is_gguf(path)} == {"blob", "page.GGUF"}


def test_any_shard_gives_them_all_even_as_links_to_blobs(contents, path):
    contents.write(path, shards=3)
    shards = sorted(path.parent.iterdir())
    for index, shard in enumerate(shards):
        shard.symlink_to(shard.rename(shard.with_name(f"blob{index}")))
    for shard in shards:
        headers = read_shards(shard)
        assert [header.path for header in headers] == shards
        assert [name for header in headers for name in header.tensors] == list(contents.tensors)


def test_a_merged_file_is_whole_whatever_its_name(contents, tmp_path):
    contents.metadata |= {"split.no": 0, "split.count": 0, "split.tensors.count": len(contents.tensors)}
    assert len(read_shards(contents.write(tmp_path / "model-00001-of-00003.gguf"))) == 1
