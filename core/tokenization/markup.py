"""Text of which some parts are markup: there a control token counts as a token, and elsewhere as text."""

from collections.abc import Iterable

from msgspec import Struct


class Piece(Struct, frozen=True, gc=False):
    text: str
    is_markup: bool = False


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
