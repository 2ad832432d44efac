"""Text of which some parts are markup: there a control token counts as a token, and elsewhere as text."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

# Private-use characters, which stand around a control token that is to stay text while a template is rendered.
AS_TEXT_START = "\U000f0000"
AS_TEXT_END = "\U000f0001"


class ImageMark(Struct, frozen=True, gc=False):
    index: int  # among the chat's images, as the request has them
    expansion: str  # takes the place of the placeholder, once the template has been rendered


class Piece(Struct, frozen=True, gc=False):
    text: str
    is_markup: bool = False
    image: ImageMark | None = None  # for which this markup stands


class MarkedText(Struct, frozen=True):
    pieces: list[Piece]

    @classmethod
    def plain(cls, text: str) -> "MarkedText":
        return cls([Piece(text)])

    @classmethod
    def joined(cls, separator: str, texts: Iterable["MarkedText"]) -> "MarkedText":
        """Empty texts are left out."""
        pieces = [piece for text in texts if text.text for piece in (Piece(separator), *text.pieces)]
        return cls(pieces[1:])

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def images(self) -> list[ImageMark]:
        return [piece.image for piece in self.pieces if piece.image]


def guarded(value: Any, controls: re.Pattern[str]) -> Any:
    """A copy in JSON's types, with marks around the control tokens of its keys and values, except in markup."""
    if isinstance(value, str):
        unmarked = value.replace(AS_TEXT_START, "").replace(AS_TEXT_END, "")
        return controls.sub(f"{AS_TEXT_START}\\g<0>{AS_TEXT_END}", unmarked)
    if isinstance(value, MarkedText):
        return "".join(piece.text if piece.is_markup else guarded(piece.text, controls) for piece in value.pieces)
    if isinstance(value, dict):
        return {guarded(key, controls): guarded(item, controls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guarded(item, controls) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    raise TypeError(f"a template takes only JSON's types, and not {type(value).__name__}")  # it could call its methods
