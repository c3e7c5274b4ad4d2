import pytest

from tests.gguf_writer import tiny_llama


@pytest.fixture
def contents():
    """A small model of the test's own, to edit and write."""
    return tiny_llama(width=32, layers=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
