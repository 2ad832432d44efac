"""A message's content: a list of parts, which is flattened here and nowhere else."""

from msgspec import Struct


class TextPart(Struct, frozen=True):
    text: str


class ImagePart(Struct, frozen=True):
    """`source` is the file's bytes, or text: base64, a data URL or another URL."""

    source: bytes | str
    place: str = "messages"  # in the request, for an error to name
    is_result: bool = False  # a tool's. Where it cannot be seen it becomes a note, since an agent would resend it


Part = TextPart | ImagePart
Content = str | list[Part]  # a string is short for one text part


def unseen(what: str) -> TextPart:
    """Stands for an image or a file in a tool's result. An agent resends that in every turn, so it is not refused."""
    return TextPart(f"[{what} omitted: this model reads only text.]")


def flatten(content: Content) -> str:
    """The text that a chat template is given."""
    return (
        content if isinstance(content, str) else "\n".join(part.text for part in content if isinstance(part, TextPart))
    )
