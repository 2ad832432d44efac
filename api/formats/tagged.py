"""Arguments between tags, as in Qwen's and GLM's XML. A string stands as it is, so only the schema tells its type.

Nothing is escaped, and a text may hold any markup. So a value does not end at its closing tag, but only where the next
key or the call's end follows that.
"""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from heddle.api.engine.types import Tool
from heddle.api.formats.arguments import (
    ArgumentReader,
    Arguments,
    ArgumentType,
    ArgumentTypes,
    start_of_partial,
    to_json,
)
from heddle.api.formats.literal_reader import KEYWORDS, LiteralReader
from heddle.api.formats.tagged_grammar import TaggedGrammar, TaggedWriter, Tags
from heddle.api.structured.json_schema import arguments_schema, notation_rule
from heddle.api.structured.keywords import fits_outwardly
from heddle.api.structured.patterns import JSON_QUOTING
from heddle.core.tokenization.markup import Piece

_SCALAR_START = re.compile(r"-?[0-9]*(\.[0-9]*)?([eE][+-]?[0-9]*)?")
_MOST_CHECKED = 64  # pieces of what may be a number. A longer one waits for its end, so that it is read only once
_BATCH = 2048  # characters of a held value that are translated at a time
_BRACKET_TYPES = {"[": "array", "{": "object"}


class TaggedArguments(Arguments, frozen=True, kw_only=True):
    """For each argument `before_key`, its key, `before_value`, its value and `after_value`, and at last `end`.

    Where a field lists several spellings, Heddle writes the first. A value that is no string is JSON or Python.
    """

    before_key: str
    before_value: tuple[str, ...]
    before_other_value: tuple[str, ...] = ()  # instead, if the tag tells that the value is no string
    after_value: tuple[str, ...]
    end: str

    def __post_init__(self) -> None:
        spellings = self.before_value, self.after_value
        if not all(isinstance(each, tuple) and each for each in spellings) or not all(map(str.strip, self.markers)):
            raise ValueError("tagged arguments need a text in each tag, and before_value and after_value are tuples")
        if self.before_key.startswith(self.end) or self.end.startswith(self.before_key):
            raise ValueError("of tagged arguments' before_key and end, neither may begin the other")

    @property
    def openers(self) -> list[str]:
        return [self.before_key, self.end]

    @property
    def markers(self) -> list[str]:
        return [*self.openers, *self.before_value, *self.before_other_value, *self.after_value]

    def rule(self, tool: Tool) -> str:
        return notation_rule(tool, functools.partial(TaggedGrammar, self), TaggedWriter)

    def types(self, tool: Tool) -> ArgumentTypes:
        return TaggedWriter(arguments_schema(tool), TaggedGrammar(self), tool.strict).types()

    def reader(self, types: ArgumentTypes) -> ArgumentReader:
        return _TaggedReader(self, types)

    def write(self, arguments: dict[str, Any]) -> list[Piece]:
        pieces = []
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            pieces += [
                Piece(self.before_key, is_markup=True),
                Piece(key),
                Piece((self.before_value if is_text else self.before_other_value or self.before_value)[0], True),
                Piece(value if is_text else to_json(value)),
                Piece(self.after_value[0], is_markup=True),
            ]
        return [*pieces, Piece(self.end, is_markup=True)]


class _HeldValue:
    """A value that may yet prove to be no string. It is translated as it grows, so its end takes no long step."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._reader = LiteralReader()
        self._json: list[str] = []
        self._unread = ""
        self._due = _BATCH  # the length at which the unread text is translated

    def add(self, text: str) -> None:
        self.pieces.append(text)
        self._unread += text
        if len(self._unread) >= self._due:
            piece, self._unread = self._reader.read(self._unread)
            self._json.append(piece)
            self._due = 2 * len(self._unread) + _BATCH

    def as_other(self, argument_type: ArgumentType) -> str:
        """The JSON of the value that the text spells, if the argument may have that. Otherwise empty."""
        piece, rest = self._reader.read(f"{self._unread} ")
        whole = "".join([*self._json, piece])
        with suppress(ValueError, RecursionError):
            value = msgspec.json.decode(whole)
            if rest == " " and any(
                all(fits_outwardly(value, each) for each in parts) for parts in argument_type.others
            ):
                return whole
        return ""


_State = Callable[[], "_State | None"]


class _TaggedReader:
    """Each state takes what it can of the text, and returns the next state, or None to wait for more."""

    def __init__(self, tags: Tags, types: ArgumentTypes) -> None:
        self.is_done = False
        self._tags = tags
        self._types = types
        self._value_ends = tuple(after + opener for after in tags.after_value for opener in (tags.before_key, tags.end))
        self._state: _State = self._first_key
        self._text = ""
        self._json = ["{"]
        self._type = ArgumentType()
        self._literal = LiteralReader()
        self._held = _HeldValue()

    def read(self, text: str) -> tuple[str, str]:
        self._text = text
        while not self.is_done and (state := self._state()):
            self._state = state
        pieces, self._json = self._json, []
        return "".join(pieces), self._text

    def _take_until(self, markers: tuple[str, ...]) -> tuple[str, str]:
        """As much text as certainly comes before any of the markers, and the marker if that has come."""
        found = _any_of(markers).search(self._text)
        start, end = found.span() if found else (start_of_partial(self._text, *markers),) * 2
        before, self._text = self._text[:start], self._text[end:]
        return before, found[0] if found else ""

    def _first_key(self) -> _State | None:
        _, marker = self._take_until((self._tags.before_key, self._tags.end))
        return self._after(marker, "")

    def _after(self, marker: str, separator: str = ", ") -> _State | None:
        if not marker:
            return None
        self.is_done = marker.endswith(self._tags.end)
        self._json.append("}" if self.is_done else separator)
        return self._key

    def _key(self) -> _State | None:
        tags = self._tags
        if not (found := _any_of(tags.before_value + tags.before_other_value).search(self._text)):
            return None
        key, self._text = self._text[: found.start()], self._text[found.end() :]
        self._json.append(f"{to_json(key)}: ")
        if tags.before_other_value:
            self._type = ArgumentType(may_be_text=found[0] in tags.before_value)
        else:
            self._type = self._types.listed.get(key, self._types.unlisted)
        return self._value

    def _value(self) -> _State | None:
        if not self._text:
            return None
        if not self._type.may_be_text or self._text[0] in self._type.brackets:
            self._literal = LiteralReader()
            return self._other_value
        if self._type.others:
            return self._text_or_other
        self._json.append('"')
        return self._string

    def _other_value(self) -> _State | None:
        piece, self._text = self._literal.read(self._text)
        self._json.append(piece)
        return self._after_other_value if self._literal.is_done else None

    def _after_other_value(self) -> _State | None:
        return self._after(self._take_until(self._value_ends)[1])

    def _string(self) -> _State | None:
        text, marker = self._take_until(self._value_ends)
        self._json.append(JSON_QUOTING.spell(text) + '"' * bool(marker))
        return self._after(marker)

    def _text_or_other(self) -> _State | None:
        text, marker = self._take_until(self._value_ends)
        if text:
            self._held.add(text)
        if not marker and (not self._held.pieces or self._may_be_other(self._held.pieces)):
            return None
        held, self._held = self._held, _HeldValue()
        text = "".join(held.pieces)
        if marker:
            self._json.append(held.as_other(self._type) or to_json(text))
            return self._after(marker)
        self._json.append(f'"{JSON_QUOTING.spell(text)}')
        return self._string

    def _may_be_other(self, pieces: list[str]) -> bool:
        if kind := _BRACKET_TYPES.get(pieces[0][0]):
            return any(kind in schemas[0]["type"] for schemas in self._type.others)
        if len(pieces) > _MOST_CHECKED:
            return True
        text = "".join(pieces)
        keywords = *KEYWORDS, *KEYWORDS.values()
        return bool(_SCALAR_START.fullmatch(text)) or any(keyword.startswith(text) for keyword in keywords)


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
