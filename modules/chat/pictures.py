"""One user's pictures in the database. Its methods decode and wait for the disk, so call them in a thread."""

import hashlib
import io
import math
import time

from PIL import Image

from halfbyte.loaders.pictures import PictureError, open_picture, read_header
from halfbyte.modules.chat.database import Database
from halfbyte.modules.library.errors import NotFound

MOST_PIXELS = 5_000_000  # a larger one is scaled down, which few models would not do themselves
MOST_PNG_BYTES = 2 * 2**20  # a larger one is a photo, and becomes a JPEG
THUMBNAIL = (480, 480)
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".heic", ".heif", ".avif", ".tif", ".tiff")


def is_picture(file_name: str, data: bytes) -> bool:
    try:
        return file_name.lower().endswith(SUFFIXES) or bool(read_header(data))
    except PictureError:
        return False


def media_type(data: bytes) -> str:
    """Of a stored picture."""
    return "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"


class Pictures:
    def __init__(self, database: Database, owner: str) -> None:
        self._database, self._owner = database, owner

    def add(self, data: bytes) -> str:
        """Keeps what a model would see of a user's file, with none of its metadata. Gives its id."""
        is_photo, image = read_header(data).format in ("JPEG", "MPO"), open_picture(data)
        if (scale := math.sqrt(MOST_PIXELS / (image.width * image.height))) < 1:
            size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
            image = image.resize(size, Image.Resampling.LANCZOS)
        return self._store(_encoded(image, is_photo), image)

    def restore(self, data: bytes) -> str:
        """Keeps an exported picture as it is."""
        header = read_header(data)
        if header.format not in ("PNG", "JPEG") or header.width * header.height > MOST_PIXELS:
            raise PictureError(f"A chat's picture must be a PNG or a JPEG of up to {MOST_PIXELS:,} pixels")
        return self._store(data, open_picture(data))

    def get(self, id: str, *, thumbnail: bool = False) -> bytes:
        query = f"SELECT {'thumbnail' if thumbnail else 'data'} FROM pictures WHERE owner = ? AND id = ?"
        for (data,) in self._database.read(query, (self._owner, id)):
            return bytes(data)
        raise NotFound("That picture is no longer stored; attach it again")

    def _store(self, data: bytes, image: Image.Image) -> str:
        image.thumbnail(THUMBNAIL)
        row = self._owner, hashlib.sha256(data).hexdigest(), time.time(), _encoded(image, True), data
        with self._database.writing():
            self._database.execute("REPLACE INTO pictures VALUES (?, ?, ?, ?, ?)", row)
        return row[1]


def _encoded(image: Image.Image, is_photo: bool) -> bytes:
    image.info, file = {}, io.BytesIO()
    if is_photo and max(image.size) <= 65_500:  # JPEG's limit
        image.save(file, "JPEG", quality=92)
        return file.getvalue()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue() if is_photo or file.tell() <= MOST_PNG_BYTES else _encoded(image, True)
