"""Guesses that a sequence goes on as it did when its last tokens stood before."""

MATCHES = 8, 4, 2  # tokens, longest first


class Lookup:
    def __init__(self, tokens: list[int]) -> None:
        """It follows `tokens` as they grow."""
        self._tokens, self._text = tokens, ""  # a character for each token, since a string is quick to search

    def guess(self, count: int) -> tuple[int, list[int]]:
        """How many tokens matched, and what came after them."""
        text = self._text = self._text + "".join(map(chr, self._tokens[len(self._text) :]))
        for length in MATCHES:
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                following = self._tokens[start + length : start + length + count]
                return length, (following * count)[:count]  # a short cycle goes round again
        return 0, []
