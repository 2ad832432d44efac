"""Generated pictures, for the requests of the `images` workload."""

import base64
import io
import random

from PIL import Image

Size = tuple[int, int]  # width and height, in pixels

MEDIA_TYPE = "image/jpeg"
LONGEST_SIDE = 8192
BLOT_PIXELS = 16  # gives files of about a photograph's size


def picture(rng: random.Random, size: Size) -> str:
    """A JPEG file in base64. Blots of random colours cover it all, so no two pictures share a tile."""
    columns, rows = (-(-side // BLOT_PIXELS) for side in size)
    blots = Image.frombytes("RGB", (columns, rows), rng.randbytes(3 * columns * rows))
    file = io.BytesIO()
    blots.resize(size, Image.Resampling.BILINEAR).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
