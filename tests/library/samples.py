"""Files as other programs write them."""

import base64
import codecs
import io
import json
import zlib

import pytest
from PIL import Image

TAVERN = {
    "name": "Zoë",
    "description": "{{char}} keeps a lighthouse.",
    "personality": "dry",
    "scenario": "A storm; <USER> knocks.",
    "first_mes": "Come in, {{user}}.",
    "mes_example": "",
}

SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
}
however_saved = pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)


BOOK = {
    "scan_depth": 2,
    "token_budget": None,
    "entries": [
        {
            "keys": ["Lamp", "light"],
            "content": "{{char}} lit the lamp.",
            "insertion_order": 2,
            "extensions": {},
        },
        {"keys": [], "content": "It is 1890.", "constant": True, "position": "before_char"},
        {"keys": ["lamp"], "secondary_keys": ["oil"], "selective": True, "content": "Oil is low."},
        {"keys": ["lamp"], "content": "Never.", "enabled": False},
    ],
}
FULL_CARD = {
    "spec": "chara_card_v2",
    "data": TAVERN | {"alternate_greetings": ["Go away, {{user}}.", "Who is it?"], "character_book": BOOK},
}
# What follows the keyword in each kind of text chunk.
TEXT_CHUNKS = {
    "tEXt": lambda text: text,
    "zTXt": lambda text: b"\0" + zlib.compress(text),
    "iTXt": lambda text: b"\0\0en\0chara\0" + text,
    "iTXt, compressed": lambda text: b"\1\0\0\0" + zlib.compress(text),
}


def card_png(kind="tEXt", **cards):
    """Each card goes in a chunk after the pixels, as SillyTavern writes it."""
    Image.new("RGB", (400, 600), "teal").save(picture := io.BytesIO(), "PNG")
    chunks = b""
    for keyword, card in cards.items():
        text = TEXT_CHUNKS[kind](base64.b64encode(json.dumps(card).encode()))
        body = f"{kind[:4]}{keyword}\0".encode() + text
        chunks += (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
    return picture.getvalue()[:-12] + chunks + picture.getvalue()[-12:]


def pdf(text):
    stream = f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 200] /Contents 4 0 R /Resources << /Font << /F1 "
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >> >>",
        f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
    ]
    body, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for index, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{index} 0 obj\n{content}\nendobj\n"
    return f"{body}{table}trailer\n<< /Size 5 /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n".encode()
