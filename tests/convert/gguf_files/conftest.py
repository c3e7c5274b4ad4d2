from functools import cache

import pytest

from tests.convert.gguf_files.models import build_case


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """Gives a case's folder, which is built once and must not be changed."""
    root = tmp_path_factory.mktemp("cases")
    return cache(lambda case: build_case(root / case, case))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"
