"""Grammars, compiled by llguidance, and the masks that hold a sequence to one.

llguidance sees the very bytes that the detokenizer writes, so what a mask allows is what the client reads.
"""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from heddle.core.tokenization.tokenizer import Tokenizer

_CONTROL = b"\xff"  # llguidance's mark on a token that no text matches


class GrammarError(Exception):
    """The grammar is malformed, too large, or matches nothing."""


class TokenTable:
    """A vocabulary as llguidance takes it. One more token stands for whichever tokens end a sequence."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], encode: Callable[[str], list[int]]) -> None:
        import llguidance  # here, so that a machine without it can still run the kernels' tests

        self.tokens, self.eos_token_id, self._encode = [*pieces, _CONTROL + b"<end>"], len(pieces), encode
        self._inner = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher

    @classmethod
    def of(cls, tokenizer: "Tokenizer", tokenizer_size: int, spelled: frozenset[int]) -> "TokenTable":
        hidden = tokenizer.special - spelled
        pieces = [_CONTROL * (token in hidden) + tokenizer.bytes_of(token) for token in range(tokenizer_size)]
        return cls(pieces, tokenizer.encode_within)

    def __call__(self, text: str) -> list[int]:
        """Text that a grammar forces is drawn in these tokens, as the model met it in training."""
        if not isinstance(text, str):
            raise TypeError("text only")  # which is how llguidance finds out
        tokens = self._encode(text)
        if all(token < self.eos_token_id for token in tokens) and self._spell(tokens) == text.encode():
            return tokens
        return self._inner.greedy_tokenize(text) if hasattr(self, "_inner") else []

    def compile(self, lark: str) -> "CompiledGrammar":
        """Takes up to a second or so, without the GIL."""
        matcher = self._matcher(self._inner, lark, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            problem = matcher.get_error().partition("\n")[0]
            raise GrammarError("nothing can match it" if problem.startswith("NoExtension") else problem)
        return CompiledGrammar(matcher, self.eos_token_id)

    def _spell(self, tokens: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in tokens)


@functools.cache
def byte_token_table() -> TokenTable:
    """Enough to tell whether a grammar is sound, at no cost for a large vocabulary."""
    return TokenTable([bytes([byte]) for byte in range(255)], lambda text: list(text.encode()))


class CompiledGrammar:
    def __init__(self, matcher: Any, end: int) -> None:
        self.matcher, self.end = matcher, end


class GrammarMatcher:
    """One sequence's place in its grammar. All the work is done in `mask`, which another thread may call."""

    def __init__(self, compiled: CompiledGrammar, stop_tokens: frozenset[int]) -> None:
        self._compiled, self._stops = compiled, [token for token in stop_tokens if token < compiled.end]
        self._matcher: Any = None
        self._unread: list[int] = []
        self._mask: np.ndarray | None = None

    def accept(self, token: int) -> None:
        self._mask = None
        if token not in self._stops:  # a step that was launched ahead may draw once more
            self._unread.append(token)

    def copy(self) -> "GrammarMatcher":
        other = copy.copy(self)
        other._matcher, other._unread = self._matcher and self._matcher.deep_copy(), list(self._unread)
        return other

    def mask(self) -> np.ndarray:
        """int32 words with a bit for each token that may come next, lowest first. None is set if the grammar failed."""
        if self._mask is None:
            matcher = self._matcher = self._matcher or self._compiled.matcher.deep_copy()
            matcher.consume_tokens(self._unread)
            self._unread.clear()
            bits, end = bytearray(matcher.compute_bitmask()), self._compiled.end
            if matcher.is_error():
                bits = bytearray(len(bits))
            if bits[end // 8] >> end % 8 & 1:
                for token in self._stops:
                    bits[token // 8] |= 1 << token % 8
            self._mask = np.frombuffer(bits, np.int32)
        return self._mask
