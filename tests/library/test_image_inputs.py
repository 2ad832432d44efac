"""Pillow images, paths and bytes in a chat."""

import base64
import copy
import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from seeing import file_of, noise

from heddle import jobs
from heddle.core.vision import pixels

PICTURE = noise(12, 8)
FILE = file_of(PICTURE)


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def parts_of(*parts):
    listed = jobs.for_chat(chat(*parts), {})
    return listed.job_of(listed.items[0]).prompts[0].messages[0].content


def seen(part):
    [image] = parts_of(part)
    return np.asarray(pixels.decoded(base64.b64decode(image.source)))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    return tmp_path / "a.png"


def test_an_image_may_be_bare_or_in_any_librarys_part(path):
    parts = [{"type": "image_pil", "image_pil": PICTURE}]
    parts += [{"type": "image", key: str(path)} for key in ("image", "path", "url")]
    for image in PICTURE, path, FILE:
        parts += [image, {"type": "image", "image": image}]
        parts += [{"type": "image_url", "image_url": value} for value in (image, {"url": image, "detail": "low"})]
    for part in parts:
        assert np.array_equal(seen(part), PICTURE), part


def test_urls_and_the_strings_of_openais_parts_are_never_paths(path):
    url = "https://images.invalid/a.png"
    first, text, second = parts_of(
        {"type": "image", "url": url}, str(path), {"type": "image_url", "image_url": {"url": str(path)}}
    )
    assert (first.source, text.text, second.source) == (url, str(path), str(path))
    assert second.place == "messages[0].content[2]"


def test_the_callers_messages_stay_as_they_are(path):
    messages = chat({"type": "image_url", "image_url": {"url": path}})
    before = copy.deepcopy(messages)
    jobs.for_chat(messages, {}).job_of(messages)
    assert messages == before


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_pillow_image_keeps_its_rotation(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn clockwise
    stored = Image.open(io.BytesIO(file_of(PICTURE, kind)))
    assert np.array_equal(seen(Image.open(io.BytesIO(file_of(PICTURE, kind, exif=exif)))), np.rot90(stored, -1))


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "YCbCr", "HSV", "F"])
def test_a_pillow_image_keeps_its_colours(mode):
    image = PICTURE.convert(mode)
    assert np.array_equal(seen(image), image.convert("RGB"))


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4"])
def test_a_pillow_image_keeps_its_sixteen_bits(dtype):
    image = Image.fromarray(np.array([[0, 100 * 257, 65535]], dtype))
    assert seen(image)[0, :, 0].tolist() == [0, 100, 255]


def test_a_pillow_image_keeps_its_transparency():
    palette = Image.new("P", (1, 1))
    palette.info["transparency"] = 0
    for image in palette, *(Image.new(mode, (1, 1)) for mode in ("RGBA", "RGBa", "LA", "PA")):
        assert seen(image).tolist() == [[[255, 255, 255]]], image.mode
