"""Enforces a budget for thinking: once it is spent, only the tokens that close the reasoning may be sampled.

It reads the answer's bytes, as the front's parser does, since a marker need not be a token of its own.
"""

import codecs
from typing import Literal

import numpy as np

from heddle.core.plan import ThinkingBudget
from heddle.core.sampling.grammar import TokenTable

_BLANKS = b" \t\r\n"


class ThinkingTracker:
    """One sequence's place in its reasoning. All its state is immutable, so a shallow copy is independent."""

    def __init__(self, budget: ThinkingBudget, token_table: TokenTable) -> None:
        self._budget = budget
        self._token_table = token_table
        self._phase: Literal["before", "within", "after"] = "within" if budget.begun else "before"
        self._left = budget.tokens
        self._tail = b""  # the last bytes, in which a marker or a character may have begun

    def accept(self, token: int) -> None:
        if self._phase == "after":
            return
        budget = self._budget
        text = self._tail + self._token_table.text_of(token)
        awaited = budget.end
        if self._phase == "before":
            text = self._after_start(text)
        elif self._left > 0:
            self._left -= 1
        else:
            awaited = budget.closing
        if self._phase == "within" and awaited in text:
            self._phase = "before" if budget.reopens else "after"
            text = text.partition(awaited)[2]
        elif self._phase == "within" and budget.exit and budget.exit in text:
            self._phase = "after"
        self._tail = text[-max(len(budget.start), len(budget.closing), len(budget.exit)) :]

    def mask(self) -> np.ndarray | None:
        """As a grammar's. None unless the reasoning has to be closed now."""
        if self._phase != "within" or self._left > 0:
            return None
        token_table = self._token_table
        if _ends_within_character(self._tail):
            return token_table.mask_of(token_table.continuation_bytes)
        closing = self._budget.closing
        written = next(count for count in reversed(range(len(closing))) if self._tail.endswith(closing[:count]))
        return token_table.mask_of(token_table(closing[written:].decode())[:1])

    def _after_start(self, text: bytes) -> bytes:
        """Looks for the start of the reasoning. Returns the text that is still of interest."""
        start = self._budget.start
        text = text.lstrip(_BLANKS)
        if text.startswith(start) or (self._budget.reopens and start in text):
            self._phase = "within"
            return text.partition(start)[2]
        if not (self._budget.reopens or start.startswith(text)):
            self._phase = "after"
        return text


def _ends_within_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text)
    return bool(decoder.getstate()[0])
