"""The calibration text and the three test texts, cut to whole windows of one model's tokens."""

import hashlib
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.quantize.text.calibration import text_of_records

WINDOW = 512
TESTS = ("wiki", "code", "chat")
CHAT_WINDOWS = 8  # what each file of conversations fills
SPARE_TOKENS = 64  # a text's count of tokens shifts where its pieces meet, and between programs
EXCERPT_CHARACTERS = 16 * WINDOW
# Python files are in the standard library, and the others in llama.cpp's source.
CALIBRATION_CODE = (
    *("argparse.py", "http/client.py", "statistics.py", "ggml/src/ggml-alloc.c"),
    *("tarfile.py", "logging/handlers.py", "difflib.py", "src/llama-kv-cache.cpp"),
)
TEST_CODE = (
    *("configparser.py", "asyncio/base_events.py", "ipaddress.py", "ggml/src/ggml.c"),
    *("smtplib.py", "fractions.py", "pdb.py", "src/llama-grammar.cpp"),
)


@dataclass(frozen=True, slots=True)
class Texts:
    calibration: str
    windows: int  # of the calibration text
    tests: dict[str, str]
    test_windows: int  # of each test

    @property
    def digest(self) -> str:
        """Results can be compared only if this is equal."""
        return digest_of(self.calibration, *self.tests.values())


def digest_of(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:8]


def make_texts(
    tokenizer: Tokenizer, validation: str, test: str, llama_cpp: Path, windows: int, test_windows: int
) -> Texts:
    """The calibration is a quarter code, a quarter conversations while they last, and the rest WikiText."""
    chats, codes = min(windows // 4, CHAT_WINDOWS), windows // 4
    parts = [
        excerpts(tokenizer, [without_unknowns(validation)], windows - chats - codes),
        excerpts(tokenizer, read_code(CALIBRATION_CODE, llama_cpp), codes),
        _chat_windows(tokenizer, "calibration", chats),
    ]
    # Each kind is spread over the whole text, so that any stretch of it has the same mix.
    placed = [((index + 0.5) / len(part), each) for part in parts for index, each in enumerate(part)]
    tests = {
        "wiki": excerpts(tokenizer, [test], test_windows),
        "code": excerpts(tokenizer, read_code(TEST_CODE, llama_cpp), test_windows),
        "chat": _chat_windows(tokenizer, "test", test_windows),
    }
    calibration = joined(tokenizer, [each for _, each in sorted(placed)])
    tested = {name: joined(tokenizer, tests[name]) for name in TESTS}
    return Texts(calibration, windows, tested, test_windows)


def without_unknowns(wikitext: str) -> str:
    """The word-level WikiText has a mark in place of each rare word."""
    return wikitext.replace(" <unk>", "")


def read_code(names: Sequence[str], llama_cpp: Path) -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    return [((library if name.endswith(".py") else llama_cpp) / name).read_text("utf-8") for name in names]


def excerpts(tokenizer: Tokenizer, documents: Sequence[str], count: int) -> list[list[int]]:
    """Windows from each document in turn, evenly spaced in it. Each begins a line."""
    windows = []
    for index in range(count):
        turn, which = divmod(index, len(documents))
        document, turns = documents[which], len(range(which, count, len(documents)))
        start = document.find("\n", len(document) * (2 * turn + 1) // (2 * turns)) + 1
        end = min(start + EXCERPT_CHARACTERS, start + len(document) // turns)
        windows.append(tokenizer.encode(document[start:end], add_bos=False)[:WINDOW])
    if any(len(window) < WINDOW for window in windows):
        raise SystemExit(f"the text that starts {documents[0][:40]!r} is too short for {count} windows")
    return windows


def _chat_windows(tokenizer: Tokenizer, use: str, count: int) -> list[list[int]]:
    path = Path(__file__).with_name(f"chats-{use}.jsonl")
    tokens = tokenizer.encode(text_of_records(path.read_text("utf-8"), path.name, tokenizer), add_bos=False)
    if len(tokens) < count * WINDOW:
        raise SystemExit(f"{path} has {len(tokens)} tokens, too few for {count} windows")
    return [tokens[index * WINDOW : (index + 1) * WINDOW] for index in range(count)]


def joined(tokenizer: Tokenizer, windows: Sequence[list[int]]) -> str:
    """The spare tokens at the end repeat the text's start."""
    return tokenizer.decode([*(token for window in windows for token in window), *windows[0][:SPARE_TOKENS]])
