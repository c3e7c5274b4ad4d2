"""The two parts of a PNG character card: the card in a text chunk, and the picture."""

import base64
import binascii
import io
import zlib
from collections.abc import Iterator

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
LARGEST_CARD = 32 * 2**20  # bytes, once it is decompressed
PICTURE_PIXELS = 256
SLICE_BYTES = 2**20


def embedded_card(data: bytes) -> bytes:
    """Pillow would decode every pixel to reach a card after them, and refuses a compressed one of 1 MB."""
    texts = {}
    for kind, chunk in _chunks(data):
        if kind in TEXT_CHUNKS:
            keyword, _, body = chunk[8:-4].partition(b"\0")
            texts[keyword.lower()] = kind, body
    found = next((texts[key] for key in (b"ccv3", b"chara") if key in texts and texts[key][1]), None)
    if found is None:
        raise ValueError("this picture holds no character card; use the original file, since sites strip it")
    try:
        text = _text(*found)
        return text if text.lstrip().startswith(b"{") else _from_base64(text)
    except (binascii.Error, zlib.error):
        raise ValueError("the card inside this picture is damaged; download it again") from None


def thumbnail(data: bytes) -> bytes:
    """A small PNG of the pixels alone."""
    from PIL import Image

    pixels = PNG_SIGNATURE + b"".join(chunk for kind, chunk in _chunks(data) if kind not in TEXT_CHUNKS)
    try:
        with Image.open(io.BytesIO(pixels), formats=["PNG"]) as image:
            image.thumbnail((PICTURE_PIXELS, PICTURE_PIXELS))
            image.convert("RGBA").save(small := io.BytesIO(), "PNG")
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("its picture is damaged or too large; download the card again") from None
    return small.getvalue()


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's type, and the whole of it: length, type, body and checksum."""
    offset = len(PNG_SIGNATURE)
    while offset + 8 <= len(data):
        end = offset + 12 + int.from_bytes(data[offset : offset + 4])
        yield data[offset + 4 : offset + 8], data[offset:end]
        offset = end


def _text(kind: bytes, body: bytes) -> bytes:
    """`body` is what follows the keyword."""
    if kind == b"zTXt":  # a method, then the text
        return _decompressed(body[1:])
    if kind == b"iTXt":  # a flag, a method, a language and a translated keyword, then the text
        text = body[2:].split(b"\0", 2)[-1]
        return text if body.startswith(b"\0") else _decompressed(text)
    return body


def _from_base64(text: bytes) -> bytes:
    """In slices, between which other threads run."""
    text = text.translate(None, b" \t\r\n")
    starts = range(0, len(text), SLICE_BYTES)
    return b"".join(base64.b64decode(text[start : start + SLICE_BYTES] + b"==") for start in starts)


def _decompressed(data: bytes) -> bytes:
    text = zlib.decompressobj().decompress(data, LARGEST_CARD + 1)
    if len(text) > LARGEST_CARD:
        raise ValueError(f"the card inside this picture is over {LARGEST_CARD // 2**20} MiB")
    return text
