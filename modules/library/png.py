"""The two parts of a PNG character card: the card in a text chunk, and the picture."""

import base64
import binascii
import io
import zlib

import png

PNG_SIGNATURE: bytes = png.signature
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
LARGEST_CARD = 32 * 2**20  # bytes, once it is decompressed
PICTURE_PIXELS = 256


def embedded_card(data: bytes) -> bytes:
    """Pillow would decode every pixel to reach a card after them, and refuses a compressed one of 1 MB."""
    texts = {}
    try:
        for kind, chunk in png.Reader(bytes=data).chunks():
            if kind in TEXT_CHUNKS:
                keyword, _, body = chunk.partition(b"\0")
                texts[keyword.lower()] = kind, body
    except png.Error:
        raise ValueError("this picture is damaged; download it again") from None
    found = next((texts[key] for key in (b"ccv3", b"chara") if key in texts and texts[key][1]), None)
    if found is None:
        raise ValueError("this picture holds no character card; use the original file, since sites strip it")
    try:
        text = _text(*found)
        return text if text.lstrip().startswith(b"{") else base64.b64decode(text + b"==")  # if unpadded
    except (binascii.Error, zlib.error):
        raise ValueError("the card inside this picture is damaged; download it again") from None


def thumbnail(data: bytes) -> bytes:
    """A small PNG of the pixels alone."""
    from PIL import Image

    try:
        chunks = png.Reader(bytes=data).chunks()
        png.write_chunks(pixels := io.BytesIO(), (each for each in chunks if each[0] not in TEXT_CHUNKS))
        with Image.open(pixels, formats=["PNG"]) as image:
            image.thumbnail((PICTURE_PIXELS, PICTURE_PIXELS))
            image.convert("RGBA").save(small := io.BytesIO(), "PNG")
    except (png.Error, OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("its picture is damaged or too large; download the card again") from None
    return small.getvalue()


def _text(kind: bytes, body: bytes) -> bytes:
    """`body` is what follows the keyword."""
    if kind == b"zTXt":  # a method, then the text
        return _decompressed(body[1:])
    if kind == b"iTXt":  # a flag, a method, a language and a translated keyword, then the text
        text = body[2:].split(b"\0", 2)[-1]
        return text if body.startswith(b"\0") else _decompressed(text)
    return body


def _decompressed(data: bytes) -> bytes:
    text = zlib.decompressobj().decompress(data, LARGEST_CARD + 1)
    if len(text) > LARGEST_CARD:
        raise ValueError(f"the card inside this picture is over {LARGEST_CARD // 2**20} MiB")
    return text
