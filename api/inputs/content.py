"""A message's content: a list of parts, which is flattened here and nowhere else."""

from msgspec import Struct


class TextPart(Struct, frozen=True):
    text: str


Content = str | list[TextPart]  # a string is short for one text part


def unseen(what: str) -> TextPart:
    """Stands for an image or a file in a tool's result. An agent resends that in every turn, so it is not refused."""
    return TextPart(f"[{what} omitted: this model reads only text.]")


def flatten(content: Content) -> str:
    """The text that a chat template is given."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
