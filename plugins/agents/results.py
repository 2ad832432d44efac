"""Any tool's result as text. Results come in dozens of shapes, and each release of an API adds more."""

from collections.abc import Callable, Iterator
from typing import Any

from heddle.api.plugin import TextPart, unseen
from heddle.plugins.openai.messages import File

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "output_image", "computer_screenshot"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "Audio"),
    **dict.fromkeys(("input_video", "input_video_reference"), "A video"),
    **dict.fromkeys(("file", "input_file", "container_upload", "pdf"), "A file"),
}
_BODY_KEYS = ("text", "content", "data", "source", "output")  # their values need no label
# Bookkeeping, and what only the other side's servers can read.
_HIDDEN_KEYS = {"cache_control", "citations", "annotations", "logprobs", "media_type", "prompt_cache_breakpoint"}
_HIDDEN_KEYS |= {"blob", "encrypted_content", "encrypted_index", "encrypted_stdout"}


def result_parts(result: Any, on_media: Callable[[str], TextPart] = unseen) -> list[TextPart]:
    """A part for each text in a JSON value, and for each other field a line such as `exit_code: 1`."""
    parts = []
    pending = [result]  # a stack, since the value may be nested more deeply than Python can recurse
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif not isinstance(value, dict):
            parts += [] if value is None else [TextPart(str(value))]
        elif text := _file_text(value):
            parts.append(TextPart(text))
        elif medium := _medium(value):
            parts.append(on_media(medium))
        else:
            pending += reversed([*_fields(value)])
    return parts


def _file_text(record: dict[str, Any]) -> str | None:
    data = record.get("file_data")
    return File(data, str(record.get("filename") or "")).text() if isinstance(data, str) else None


def _medium(record: dict[str, Any]) -> str | None:
    """What it is, if it is not text."""
    match record:
        case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return "A document"
        case {"file_type": str(kind)} | {"type": str(kind)}:
            return _MEDIA.get(kind)
    return None


def _fields(record: dict[str, Any]) -> Iterator[Any]:
    """The labelled fields, and then the body."""
    if isinstance(text := record.get("text"), str) and str(record.get("type")).endswith("text"):
        yield text
        return
    body = [record[key] for key in _BODY_KEYS if record.get(key) is not None]
    for key, value in record.items():
        if key in _BODY_KEYS or key in _HIDDEN_KEYS or value in (None, "", [], {}) or (key == "type" and body):
            continue
        if key in ("image_url", "audio_url"):
            yield {"type": key}  # which becomes the note for that medium
        else:
            yield [f"{key}:", value] if isinstance(value, list | dict) else f"{key}: {value}"
    yield body
