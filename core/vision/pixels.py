"""From an image file's bytes to upright RGB pixels. The front checks a file with this, and a worker decodes it.

For a broken file, Pillow raises exceptions of many kinds.
"""

import io
import math
import re
import time
from contextlib import suppress

from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ImageFile import ImageFile

MAX_ASPECT_RATIO = 200  # beyond it image processors fail, so a longer strip is padded
BACKGROUND = "white"
# Of CPU time. Pillow loops in Python over a file's segments, of which a small image may have millions.
HEADER_SECONDS = 0.5
CHECK_SECONDS = 10

# By how their files start. `Image.open` would warn of a large image before Heddle's own limit could refuse it.
_READERS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,  # also the first picture of an MPO
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
# By EXIF's orientation. From 5 on, the sides change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UPRIGHT = 1


class _TimedFile(io.BytesIO):
    """Fails once its thread has used so much CPU time, since other callers' images wait for that thread."""

    def __init__(self, data: bytes, seconds: float) -> None:
        super().__init__(data)
        self._seconds = seconds
        self._deadline = time.thread_time() + seconds

    def read(self, size: int | None = -1) -> bytes:
        if time.thread_time() > self._deadline:
            raise ValueError(f"it takes over {self._seconds} seconds of CPU time")
        return super().read(size)


def size_of(data: bytes) -> tuple[int, int]:
    """The size that `decoded` gives, from the header alone."""
    image = _opened(data, HEADER_SECONDS)
    width, height = image.size
    return padded_size(height, width) if _orientation(image) >= 5 else padded_size(width, height)


def padded_size(width: int, height: int) -> tuple[int, int]:
    least = -(-max(width, height) // MAX_ASPECT_RATIO)
    return max(width, least), max(height, least)


def check(data: bytes) -> None:
    """Fails where `decoded` would, in less time."""
    image = _opened(data, CHECK_SECONDS)
    image.draft(None, (1, 1))  # all of a JPEG is read, but scaled to an eighth
    image.load()


def decoded(data: bytes) -> Image.Image:
    """The first frame, turned as its EXIF tag says, on a white ground."""
    image: Image.Image = _opened(data)
    orientation = _orientation(image)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if image.mode.startswith("I"):
        image = _in_8_bits(image)
    size = padded_size(*image.size)
    if size == image.size and not image.has_transparency_data:
        return image.convert("RGB")
    canvas = Image.new("RGB", size, BACKGROUND)
    image = image.convert("RGBA")
    canvas.paste(image, mask=image)
    return canvas


def _opened(data: bytes, seconds: float = math.inf) -> ImageFile:
    for start, reader in _READERS.items():
        if re.match(start, data, re.DOTALL):
            return reader(_TimedFile(data, seconds))
    raise ValueError("it is not a JPEG, PNG, WebP, GIF or BMP file")


def _orientation(image: Image.Image) -> int:
    """As in a browser, a tag does not count if it is broken or follows the pixels."""
    with suppress(Exception):
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # a PNG's own method decodes the file
        if orientation in _TURNS:
            return int(orientation)
    return _UPRIGHT


def _in_8_bits(image: Image.Image) -> Image.Image:
    """A grey of 16 bits, which `convert` would clip."""
    levels = [round(value / 257) for value in range(2**16)]
    if "transparency" in image.info:
        levels[image.info["transparency"]] = 255
    grey = image.convert("I").point(levels, "L")
    grey.info.pop("transparency", None)
    return grey
