"""Opens a picture as people have them. It imports no torch."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from halfbyte.kernels.errors import HalfbyteError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 64_000_000  # above the 50 megapixels of today's phones
DAMAGE = (OSError, ValueError, SyntaxError, EOFError)  # what Pillow's decoders raise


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
        image = ImageOps.exif_transpose(read_header(data))
        if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
            image = image.convert("I").point(lambda level: level / 257).convert("L")
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    except DAMAGE as error:
        raise PictureError(f"The picture is damaged: {error}") from error
