"""A tool format as words that may be spaced in any way. The grammar and the parser both take their patterns from here.

The patterns mean the same to Python's `re` and to llguidance.
"""

import functools
import re

from msgspec import Struct

from heddle.api.engine.types import Tool
from heddle.api.inputs.tools import CALL_ID, CALL_NUMBER, ToolFormat

BLANKS = " \t\r\n"
BLANK = r"[ \t\r\n]"
_PLACEHOLDERS = {CALL_ID: "[A-Za-z0-9_-]{1,32}", CALL_NUMBER: "[0-9]{1,9}"}
_PLACEHOLDER = re.compile(f"({'|'.join(map(re.escape, _PLACEHOLDERS))})")
# Words end at JSON's punctuation and at whitespace, though not within a string or a marker. Whitespace after a letter
# and a colon after the name stay in the word, since nothing else would show where it ends.
_WORD = re.compile(r"""(?: "[^"]*" | <[^<>\s]*> | \[/?[A-Z_]+\] | NAME: | (?<=\w)\s | [^\s{}\[\],:"] )+ | \S""", re.X)

Phrases = list[tuple[str, ...]]  # alternatives, each a row of words


class CallSyntax(Struct, frozen=True, kw_only=True):
    """The parts of a format's calls, in their order. Any alternative of one part may follow any of the part before."""

    opening: Phrases
    before_name: Phrases
    name_prefixes: list[str]  # the name is within a word, such as a JSON string
    name_suffixes: list[str]
    after_name: Phrases
    tails: Phrases
    between: Phrases
    closing: Phrases

    @classmethod
    def of(cls, tool_format: ToolFormat) -> "CallSyntax":
        befores, prefixes, suffixes, afters = zip(*map(_split_head, tool_format.heads), strict=True)
        return cls(
            opening=[_words(tool_format.opening)],
            before_name=sorted(set(befores)),
            name_prefixes=sorted(set(prefixes), reverse=True),  # the longer first
            name_suffixes=sorted(set(suffixes)),
            after_name=sorted(set(afters)),
            tails=[_words(tail) for tail in tool_format.tails],
            between=[_words(tool_format.between or "")],
            closing=[_words(tool_format.closing)],
        )

    def up_to_name(self, partial: bool = False) -> str:
        return f"{pattern_of(self.before_name, partial)}{BLANK}*{any_word(self.name_prefixes, partial)}"

    def from_name(self, partial: bool = False) -> str:
        return any_word(self.name_suffixes, partial) + pattern_of(self.after_name, partial)


def literal(text: str, partial: bool = False) -> str:
    """With `partial`, here and below, a pattern also matches if the text ends early. Only Python can read that."""
    letters = (letter if letter.isalnum() or not letter.isascii() else rf"\x{ord(letter):02x}" for letter in text)
    return "".join(_or_end(letter, partial) for letter in letters)


def word_pattern(word: str, partial: bool = False) -> str:
    return "".join(
        _or_end(_PLACEHOLDERS[part], partial) if part in _PLACEHOLDERS else literal(part, partial)
        for part in _PLACEHOLDER.split(word)
    )


def any_word(words: list[str], partial: bool = False) -> str:
    return f"(?:{'|'.join(word_pattern(word, partial) for word in words)})"


def pattern_of(phrases: Phrases, partial: bool = False) -> str:
    alternatives = ("".join(f"{BLANK}*{word_pattern(word, partial)}" for word in words) for words in phrases)
    return f"(?:{'|'.join(alternatives)})"


def _or_end(pattern: str, partial: bool) -> str:
    return rf"(?:{pattern}|\Z)" if partial else pattern


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text))


def _split_head(head: str) -> tuple[tuple[str, ...], str, str, tuple[str, ...]]:
    words = _words(head)
    place = next(place for place, word in enumerate(words) if "NAME" in word)
    prefix, suffix = words[place].split("NAME")
    return words[:place], prefix, suffix, words[place + 1 :]


class Head(Struct, frozen=True):
    name: str
    length: int  # of all that comes before the arguments


class _HeadPatterns(Struct, frozen=True):
    first: re.Pattern[str]  # from the start of the calls up to the name
    later: re.Pattern[str]  # from the end of a call's arguments up to the next name
    rest: re.Pattern[str]  # from the name up to the arguments


@functools.cache
def _head_patterns(tool_format: ToolFormat, partial: bool) -> _HeadPatterns:
    syntax = CallSyntax.of(tool_format)
    start = f"(?:{BLANK}*{literal(tool_format.start, partial)})" if tool_format.start else "(?:)"
    if not tool_format.needs_start:
        start += "?"
    return _HeadPatterns(
        re.compile(start + pattern_of(syntax.opening, partial) + syntax.up_to_name(partial)),
        re.compile(pattern_of(syntax.tails) + pattern_of(syntax.between) + syntax.up_to_name()),
        re.compile(f"{syntax.from_name(partial)}{BLANK}*(?={any_word(tool_format.arguments.openers, partial)})"),
    )


class HeadReader:
    """Finds which tool a text calls, and where its arguments begin."""

    def __init__(self, tool_format: ToolFormat, tools: list[Tool]) -> None:
        self._format = tool_format
        self._tools = tools
        self._whole = _head_patterns(tool_format, partial=False)
        self._partial = _head_patterns(tool_format, partial=True)

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """By their spelling, the longest first, which is the one that the grammar's lexer follows."""
        tools = sorted(self._tools, key=lambda tool: len(tool.name), reverse=True)
        return {self._format.spelling_of(tool.name): tool.name for tool in tools}

    def read(self, text: str, is_first: bool) -> Head | None:
        if lead := (self._whole.first if is_first else self._whole.later).match(text):
            place = lead.end()
            for spelling, name in self._names.items():
                if len(text) - place <= len(spelling) and spelling.startswith(text[place:]):
                    return None  # as in `read(` beside a tool `read(new)`
                if text.startswith(spelling, place) and (rest := self._whole.rest.match(text, place + len(spelling))):
                    return Head(name, rest.end())
        return None

    def may_become_first(self, text: str) -> bool:
        """Whether more text could make it the head of a first call."""
        if not (lead := self._partial.first.match(text)):
            return False
        after = text[lead.end() :]
        return any(
            name.startswith(after) or (after.startswith(name) and self._partial.rest.match(after, len(name)))
            for name in self._names
        )
