"""A message's content: a list of parts, which is flattened here and nowhere else."""

from msgspec import Struct


class TextPart(Struct, frozen=True):
    text: str


Content = str | list[TextPart]  # a string is short for one text part


def flatten(content: Content) -> str:
    """The text that a chat template is given."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
