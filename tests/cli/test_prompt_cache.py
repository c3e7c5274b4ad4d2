"""What the command line does with the prompt cache's folder."""

import pytest

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.cli.main import main
from halfbyte.modules.cli.serve import check_prompt_cache
from halfbyte.modules.engine.cache.disk.folder import BLOCK_BYTES, ModelFolder, held_bytes
from halfbyte.modules.model.options import PromptCache
from tests.cli.test_arguments import settings
from tests.loaders.stores import put


@pytest.fixture
def cache(tmp_path):
    """With one entry for each of two models."""
    put(tmp_path / "models", "a.gguf", "b.gguf")
    for model in (tmp_path / "models").iterdir():
        assert ModelFolder(tmp_path / "prompt_cache", 2**20, model).add(bytes(16), 0, [b"page"])
    return tmp_path / "prompt_cache"


@pytest.mark.parametrize(("size", "expected"), [("0", 0), ("1.5", 3 << 29), ("300MiB", 300 << 20)])
def test_the_flag_is_a_size_and_zero_is_off(tmp_path, size, expected):
    chosen = settings(f"--user-data-dir {tmp_path} --prompt-cache {size}").loading.prompt_cache
    assert chosen == (PromptCache(tmp_path / "prompt_cache", expected) if expected else None)


def test_a_start_without_the_flag_names_what_is_left_and_keeps_it(tmp_path, cache, caplog):
    caplog.set_level("INFO", "halfbyte")
    check_prompt_cache(settings(f"--user-data-dir {tmp_path}"))
    assert f"{cache} still holds" in caplog.text and held_bytes(cache) == 2 * BLOCK_BYTES


def test_a_folder_that_cannot_be_made_stops_the_server(tmp_path):
    (tmp_path / "prompt_cache").touch()
    with pytest.raises(HalfbyteError, match="cannot be kept in"):
        check_prompt_cache(settings(f"--user-data-dir {tmp_path} --prompt-cache 1"))


def test_removing_a_model_removes_its_entries_alone(tmp_path, cache):
    folders = "--model-dir", str(tmp_path / "models"), "--user-data-dir", str(tmp_path)
    assert main(["remove", str(tmp_path / "models/a.gguf"), "--yes", *folders]) == 0
    assert [note.read_text() for note in cache.glob("*/model")] == [str(tmp_path / "models/b.gguf")]
    assert held_bytes(cache) == BLOCK_BYTES
