"""Reads a file that a user attaches to a message."""

import io

from halfbyte.loaders.pictures import PictureError
from halfbyte.modules.chat.pictures import Pictures
from halfbyte.modules.chat.tree import Attachment
from halfbyte.modules.library.documents import naming_file, replace_lone_surrogates
from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.text import decode

MOST_CHARACTERS = 2_000_000  # beyond any context


def read_picture(file_name: str, data: bytes, pictures: Pictures) -> Attachment:
    try:
        return Attachment(file_name, "", pictures.add(data))
    except PictureError as error:
        raise BadFile(f"{file_name}: {error}") from error


def read_attachment(file_name: str, data: bytes) -> Attachment:
    """A long PDF takes seconds, so call it in a thread."""
    with naming_file(file_name):
        is_pdf = data.startswith(b"%PDF-") or file_name.lower().endswith(".pdf")
        text = (_pdf_text(data) if is_pdf else decode(data)).strip("\n")
        if not text.strip():
            raise ValueError("it holds no text" + ("; a scan needs text recognition first" if is_pdf else ""))
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"it has over {MOST_CHARACTERS:,} characters; attach a part of it")
    return Attachment(file_name, text)


def _pdf_text(data: bytes) -> str:
    import pypdf

    pages, characters = [], 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(page.extract_text())
            characters += len(pages[-1])
            if characters > MOST_CHARACTERS:
                break
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise ValueError("it is encrypted; save a copy with no password") from None
    except Exception as error:  # a damaged file can end pypdf with almost any built-in error
        raise ValueError(f"it is not a readable PDF ({error})") from None
    return replace_lone_surrogates("\n\n".join(pages))
