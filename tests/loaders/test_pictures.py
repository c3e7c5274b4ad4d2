import io
import struct
import zlib

import pytest
from PIL import Image, ImageOps

from halfbyte.loaders.pictures import PictureError, open_picture, read_header
from tests.photos import BLUE, RED, halves, saved, turned

WHITE, GREY = (255, 255, 255), (128, 128, 128)


def see_through(mode):
    image = halves().convert("RGBA")
    image.paste((0, 0, 0, 0), (32, 0, 64, 32))
    return image.convert(mode)


@pytest.mark.parametrize(
    ("data", "left", "right"),
    [
        pytest.param(saved(), RED, BLUE, id="PNG"),
        pytest.param(turned(), RED, BLUE, id="turned JPEG"),
        pytest.param(saved(format="WEBP"), RED, BLUE, id="WebP"),
        pytest.param(saved(format="BMP"), RED, BLUE, id="BMP"),
        pytest.param(
            saved(format="GIF", save_all=True, append_images=[halves().rotate(180)]), RED, BLUE, id="GIF"
        ),
        pytest.param(saved(format="MPO", save_all=True, append_images=[halves()]), RED, BLUE, id="two JPEGs"),
        pytest.param(saved(halves().convert("CMYK"), "JPEG"), RED, BLUE, id="CMYK"),
        pytest.param(saved(see_through("RGBA")), RED, WHITE, id="transparent"),
        pytest.param(saved(see_through("RGBA"), "GIF"), RED, WHITE, id="transparent GIF"),
        pytest.param(saved(see_through("LA")), (76, 76, 76), WHITE, id="transparent grey"),
        pytest.param(saved(Image.new("L", (64, 32), 128), "JPEG"), GREY, GREY, id="grey"),
        pytest.param(saved(Image.new("I;16", (64, 32), 2**15)), GREY, GREY, id="16 bits"),
    ],
)
def test_a_picture_opens_upright_in_its_colours(data, left, right):
    image = open_picture(data)
    assert (image.mode, image.size) == ("RGB", (64, 32))
    assert [*image.getpixel((8, 16)), *image.getpixel((56, 16))] == pytest.approx([*left, *right], abs=8)


def claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + saved()[24:29]
    return saved()[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved()[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "words"),
    [(b"<svg/>", "no PNG"), (b"", "no PNG"), (saved(format="TIFF"), "no PNG")]
    + [(claiming(side), "64,000,000 pixels") for side in (8001, 10_000, 100_000)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_header_alone_refuses_what_is_no_picture_or_too_large(data, words):
    with pytest.raises(PictureError, match=words):
        read_header(data)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_half_a_file_is_damaged(format):
    data = saved(Image.effect_noise((64, 64), 50), format)
    with pytest.raises(PictureError, match="damaged"):
        open_picture(data[: len(data) // 2])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_once_even_if_another_tag_has_an_odd_type(orientation):
    exif, image = Image.Exif(), halves()
    exif[0x0112], exif[0x010E] = orientation, "at home"
    image.paste("white", (0, 0, 16, 16))
    photo = saved(image, "JPEG", exif=exif)
    odd = photo.replace(b"\x01\x0e\x00\x02", b"\x01\x00\x00\x02")  # a width, as text
    assert odd != photo
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(photo))).tobytes()
    assert open_picture(odd).tobytes() == ImageOps.exif_transpose(open_picture(odd)).tobytes() == expected
