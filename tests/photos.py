"""Pictures as people have them. Upright, each is red on the left and blue on the right."""

import base64
import io

from PIL import Image

RED, BLUE = (255, 0, 0), (0, 0, 255)


def halves(size=(64, 32)):
    image = Image.new("RGB", size, BLUE)
    image.paste(RED, (0, 0, size[0] // 2, size[1]))
    return image


def saved(image=None, format="PNG", **options):
    (image or halves()).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(size=(64, 32)):
    """As a phone stores a photo: on its side, with a note that says so, and one of where it was taken."""
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "at home"
    return saved(halves(size).rotate(90, expand=True), "JPEG", exif=exif)


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"
