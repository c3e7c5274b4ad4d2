"""Opens a picture as people have them. It imports no torch."""

import io
import struct
from contextlib import suppress

from PIL import ExifTags, Image, UnidentifiedImageError

from halfbyte.kernels.errors import HalfbyteError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64_000_000  # above the 50 megapixels of today's phones
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)  # what Pillow's decoders raise
# By EXIF's orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PictureError(HalfbyteError):
    """A picture is broken, of an unknown format, or too large."""


def read_header(data: bytes) -> Image.Image:
    """The picture with no pixel decoded yet, which takes no time."""
    too_large = f"The picture has over {MAX_PIXELS:,} pixels; scale it down"
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise PictureError(too_large) from None
    except UnidentifiedImageError:
        raise PictureError("The picture is no PNG, JPEG, WebP, GIF or BMP; save it as one of those") from None
    except DAMAGE as error:
        raise PictureError(f"The picture is damaged: {error}") from error
    if image.width * image.height > MAX_PIXELS:
        raise PictureError(too_large)
    return image


def open_picture(data: bytes) -> Image.Image:
    """In RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    try:
        image = _upright(read_header(data))
        if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
            image = image.convert("I").point(lambda level: level / 257).convert("L")
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    except DAMAGE as error:
        raise PictureError(f"The picture is damaged: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's exif_transpose also writes the other tags anew, and fails on one of an odd type."""
    image.load()
    with suppress(*DAMAGE):  # the pixels are whole, whatever the notes on them are
        if (turn := TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return image
