"""Turns the paths, bytes and Pillow images in a chat into the image parts of OpenAI's API."""

import base64
import io
import os
import threading
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from heddle.api.errors import ApiError
from heddle.api.inputs.images.reader import MAX_IMAGE_BYTES
from heddle.core.errors import one_line

_LOCAL = Image.Image | os.PathLike | bytes | bytearray | memoryview
_URL_STARTS = "data:", "http://", "https://"
_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"
_LOADING = threading.Lock()  # Pillow reads a file when its pixels are first used, and chats may share one image


def has_images(chat: Any) -> bool:
    return any(_source(part) is not None for message in _listed(chat) for part in _parts(message))


def with_images_as_data(chat: Any) -> Any:
    """A copy. Whatever is malformed stays, for the dialect to name."""
    if not has_images(chat):
        return chat
    return [_message(message, f"messages[{index}]") for index, message in enumerate(chat)]


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else ()


def _parts(message: Any) -> list[Any] | tuple[Any, ...]:
    return _listed(message.get("content")) if isinstance(message, dict) else ()


def _message(message: Any, place: str) -> Any:
    content = [_part(part, f"{place}.content[{index}]") for index, part in enumerate(_parts(message))]
    return message | {"content": content} if content else message


def _source(part: Any) -> Any:
    """The image of a part that the server would not take as it is. A string in the result is never a path."""
    match part:
        case {"type": "image_url", "image_url": {"url": source} | source}:
            return source if isinstance(source, _LOCAL) else None
        case {"type": "image", "image": source} | {"type": "image", "path": source} | {"type": "image", "url": source}:
            is_path = isinstance(source, str) and not source.startswith(_URL_STARTS)
            return Path(source) if is_path else source  # these are transformers' parts
        case {"type": "image_pil", "image_pil": source}:  # vLLM's
            return source
    return part if isinstance(part, _LOCAL) else None


def _part(part: Any, place: str) -> Any:
    if (source := _source(part)) is None:
        return part
    try:
        url = source if isinstance(source, str) else base64.b64encode(_file(source)).decode()
    except Exception as error:  # Pillow's readers raise many kinds
        raise ApiError(f"Invalid {place}: the image cannot be read: {one_line(error)[:300]}.", param=place) from None
    return {"type": "image_url", "image_url": url}


def _file(source: Any) -> bytes:
    if isinstance(source, Image.Image):
        return _png(source)
    if isinstance(source, os.PathLike):
        return _read(Path(source).expanduser())
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    raise TypeError(f"expected a Pillow image, a path, bytes or a URL, got {type(source).__name__}")


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise OSError(f"there is no file at {path}")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise OSError(f"{path} is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
    return path.read_bytes()


def _png(image: Image.Image) -> bytes:
    """Lossless and with its orientation, so the model sees the same pixels as from the image's own file."""
    exif = Image.Exif()
    with _LOADING:
        image.load()  # which turns a TIFF, and removes its tag
        exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        image = image.copy()
    if image.mode not in _PNG_MODES:
        colours = "RGBA" if image.has_transparency_data else "RGB"
        image = image.convert("I").convert("I;16") if image.mode.startswith("I") else image.convert(colours)
    file = io.BytesIO()
    image.save(file, "PNG", exif=exif, compress_level=1)
    return file.getvalue()
