"""Incremental detokenization: tokens to text, one at a time."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: "Tokenizer", skip_special: bool, spelled: frozenset[int] = frozenset()) -> None:
        """The special tokens in `spelled` are written as their text, even with `skip_special`."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special - spelled if skip_special else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = True  # SentencePiece drops the space before a text's first token

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._tokenizer.opening_bytes_of(token) if self._at_start else self._tokenizer.bytes_of(token)
        self._at_start = False
        return self._decoder.decode(data)

    def skip(self, prompt: Sequence[int]) -> None:
        """Takes up the text where a prompt leaves off, which may be inside a character."""
        for token in prompt[-8:]:
            self.add(token)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
