"""What the page says of an error, against every message in the code that its jobs run."""

import ast
import re

import pytest

from halfbyte.modules.serving.page_advice import FIELDS, FLAG, PHRASES, for_page
from tests.server_process import CHECKOUT

FOLDERS = ("loaders", "kernels", "modules/model", "modules/engine", "modules/convert", "modules/quantize")
OF_BENCHMARKS = {"--act-order", "--streams", "--depth", "--window"}  # which the page does not run


def texts(node):
    """The strings in a file, but for its docstrings and what it logs. X stands for a value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not isinstance(node, ast.Expr):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


@pytest.fixture(scope="module")
def messages():
    sources = (path.read_text() for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*.py"))
    trees = (ast.parse(source) for source in sources if re.search("--[a-z]|HF_TOKEN|same command", source))
    return [text for tree in trees for text in texts(tree) if " " in text]


def test_a_flag_is_left_only_if_the_server_takes_it_and_the_page_has_nothing_for_it(messages):
    flag_files = [*(CHECKOUT / "modules/cli/flags").glob("*.py"), CHECKOUT / "modules/cli/serve.py"]
    declared = {flag for path in flag_files for flag in re.findall('"(--[a-z-]+)"', path.read_text())}
    allowed = (declared | OF_BENCHMARKS | {"--verbose", "--master-addr"}) - FIELDS.keys()
    reworded = list(map(for_page, messages))
    assert [text for text in reworded if set(FLAG.findall(text)) - allowed] == []
    assert [text for text in reworded if re.search("same command|`(quantize|convert|download)", text)] == []


def test_each_phrase_is_in_some_message(messages):
    trees = (
        ast.parse((CHECKOUT / f"modules/cli/{name}.py").read_text()) for name in ("download", "quantize")
    )
    known = "\n".join([*messages, *(text for tree in trees for text in texts(tree))])
    assert [pattern for pattern, _ in PHRASES if not re.search(pattern, known)] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--threads must be from 1 to 1024, not 5000", "Threads must be from 1 to 1024, not 5000"),
        ("the disk is full; make room or give another --out", "the disk is full; make room"),
        (
            "it is short; raise --cpu-memory",
            "it is short; raise --cpu-memory. Whoever starts the server sets --cpu-memory.",
        ),
        ("/hub/models--org--threads is empty", "/hub/models--org--threads is empty"),
    ],
)
def test_rewording(message, expected):
    assert for_page(message) == expected
