from functools import cache

import pytest

from tests.convert.commands import convert
from tests.convert.gguf_files.models import build_case


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """Gives a case's folder, which is built once and must not be changed."""
    root = tmp_path_factory.mktemp("cases")
    return cache(lambda case: build_case(root / case, case))


@pytest.fixture(scope="package")
def file_of(folder_of):
    """Gives a case's GGUF, which is written once."""

    @cache
    def written(case):
        path = folder_of(case).with_name(f"{case}.gguf")
        assert convert(folder_of(case), "--to", "gguf", "--out", path) == 0
        return path

    return written


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"
