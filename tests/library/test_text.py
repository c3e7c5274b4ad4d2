import pytest

from halfbyte.modules.library.documents import write_atomically
from halfbyte.modules.library.text import decode

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"], ids=ascii)
@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"], ids=len)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_unicode_file_gives_its_text(encoding, mark, ending):
    for text in ("x", "name: Zoë 🙂\n\n你好\x85\u2028\x0c\n", "a: \x1b[31m░▒▓│┤╡╢"):
        assert decode((mark + text.replace("\n", ending)).encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "complaint"),
    [("name: Zoë\n".encode("cp1252"), "not UTF-8 text .see byte 8"), (b"text\0text", "NUL bytes")],
)
def test_other_bytes_are_refused_and_never_guessed_at(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        decode(data)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left")

    write_atomically(file := tmp_path / "new/a.yaml", b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(file, b"new")
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], b"old")
