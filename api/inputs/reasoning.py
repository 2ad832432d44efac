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
REASONING_FORMATS = (
    THINK,
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4's
    ReasoningFormat("<seed:think>", "</seed:think>"),
)
# Not among those, since its end marker ends any turn, also in other models: a client's text may never spell it.
HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>")
REASONING_MARKERS = tuple(marker for each in REASONING_FORMATS for marker in (each.start, each.end))
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_MARKER = re.compile(f"({'|'.join(map(re.escape, REASONING_MARKERS))})")


def reasoning_format_in(text: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if each.start in text or each.end in text), None)


def nearest_effort(effort: str, known: list[str]) -> str:
    """Of two that are as near, the greater. Only "none" becomes "none"."""
    candidates = [each for each in reversed(known) if each != "none" or effort == "none"]
    if effort not in EFFORTS or not candidates:
        return effort
    return min(candidates, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))


def with_reasoning_markup(text: str) -> MarkedText:
    return MarkedText([Piece(part, bool(index % 2)) for index, part in enumerate(_MARKER.split(text)) if part])
