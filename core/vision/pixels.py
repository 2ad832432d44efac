"""From an image file's bytes to upright RGB pixels. The front checks a file with this, and a worker decodes it."""

import io

from PIL import Image, ImageOps

FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"
MAX_ASPECT_RATIO = 200  # beyond it image processors fail, so a longer strip is padded
BACKGROUND = "white"


def opened(data: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def padded_size(width: int, height: int) -> tuple[int, int]:
    least = -(-max(width, height) // MAX_ASPECT_RATIO)
    return max(width, least), max(height, least)


def decoded(data: bytes) -> Image.Image:
    """The first frame, turned as its EXIF tag says. Raises OSError, ValueError or SyntaxError for a broken file."""
    image = ImageOps.exif_transpose(opened(data))
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = image.point(lambda value: value / 257)
    size = padded_size(*image.size)
    if size == image.size and not image.has_transparency_data:
        return image.convert("RGB")
    canvas = Image.new("RGB", size, BACKGROUND)
    image = image.convert("RGBA")
    canvas.paste(image, mask=image)
    return canvas
