"""The markers between which a model writes its reasoning."""

import re
from typing import Literal

from msgspec import Struct

from heddle.core.tokenization.markup import MarkedText, Piece

ReasoningState = Literal["none", "possible", "begun"]  # at the start of an answer


class ReasoningFormat(Struct, frozen=True):
    start: str
    end: str

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.start) > text.rfind(self.end)


THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = THINK, ReasoningFormat("[THINK]", "[/THINK]")
REASONING_MARKERS = tuple(marker for each in REASONING_FORMATS for marker in (each.start, each.end))
_MARKER = re.compile(f"({'|'.join(map(re.escape, REASONING_MARKERS))})")


def reasoning_format_in(text: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if each.start in text or each.end in text), None)


def with_reasoning_markup(text: str) -> MarkedText:
    return MarkedText([Piece(part, bool(index % 2)) for index, part in enumerate(_MARKER.split(text)) if part])
