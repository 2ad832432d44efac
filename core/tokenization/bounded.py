"""Tokenizes a text of any size in time and memory that follow a limit on its tokens."""

from collections.abc import Callable

LONG_TEXT = 2**18  # characters. Of a longer text the start is tried first
CUT_MARGIN = 64  # tokens, since cutting a text can change its last few
# A tokenizer takes some 100 bytes for each character, also of a run of spaces that makes few tokens or none.
MIN_CHARACTERS = 2**20  # that are tokenized whatever the limit on tokens
CHARACTERS_PER_TOKEN = 12

Encode = Callable[[str], list[int]]


class TooManyTokens(Exception):
    def __init__(self, at_least: int) -> None:
        self.at_least = at_least


class TooManyCharacters(Exception):
    pass


def max_characters(max_tokens: int) -> int:
    return max(MIN_CHARACTERS, CHARACTERS_PER_TOKEN * max_tokens)


def encode_start(encode: Encode, text: str, max_tokens: int, length: int) -> tuple[list[int], bool]:
    """The text's tokens, or only those of a start that is well beyond `max_tokens`. Also whether they are all.

    It tries `length` characters, and then doubles that. Raises TooManyCharacters rather than go beyond their limit.
    """
    most = max_characters(max_tokens)
    while length < len(text):
        tokens = encode(text[:length])
        if len(tokens) > max_tokens + CUT_MARGIN:
            return tokens, False
        if length >= most:
            raise TooManyCharacters(f"more than {most:,} characters")
        length = min(2 * length, most)
    return encode(text), True


def encode_bounded(encode: Encode, text: str, max_tokens: int | None) -> list[int]:
    """Raises TooManyTokens for a long text whose start is already beyond `max_tokens`."""
    if max_tokens is None:
        return encode(text)
    tokens, is_whole = encode_start(encode, text, max_tokens, LONG_TEXT)
    if not is_whole:
        raise TooManyTokens(len(tokens) - CUT_MARGIN)
    return tokens
