"""Turns a value in Python's or Gemma's notation into JSON as it arrives.

It checks nothing: the grammar has done that. What it does not know passes through, and so makes the JSON invalid.
"""

import re

from heddle.api.formats.arguments import start_of_partial
from heddle.api.structured.patterns import JSON_QUOTING

KEYWORDS = {"True": "true", "False": "false", "None": "null"}
AFTER_ARGUMENT = ",)\n"  # a quote ends an argument's string only before one of these

_WORD = re.compile(r"[\w.+-]+")
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|u[0-9a-fA-F]{4}|[^xuU])", re.DOTALL)
_LONGEST_ESCAPE = 10
_ESCAPE_OR_QUOTE = {quote: re.compile(rf"[\\{quote}]") for quote in "'\""}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}

Step = tuple[str, int] | None  # JSON and the place after its source, or None to wait for more text


class LiteralReader:
    def __init__(self, raw_quote: str = "", is_call: bool = False) -> None:
        """With a `raw_quote`, strings have that and no escapes, and keys need none. A call is `(key=value)`."""
        self.is_done = False
        self._raw_quote = raw_quote
        self._is_call = is_call
        self._closers: list[str] = []  # of the open containers
        self._at_key = False
        self._quote = ""  # of the open string

    def read(self, text: str) -> tuple[str, str]:
        pieces = []
        place = 0
        while place < len(text) and not self.is_done:
            if not self._quote:
                step = self._between_strings(text, place)
            else:
                step = self._in_raw_string(text, place) if self._raw_quote else self._in_string(text, place)
            if not step:
                break
            piece, place = step
            pieces.append(piece)
            self.is_done = not self._closers and not self._quote
        return "".join(pieces), text[place:]

    @property
    def _in_call(self) -> bool:
        return self._closers[-1:] == [")"]

    def _between_strings(self, text: str, place: int) -> Step:
        letter = text[place]
        for quote in [self._raw_quote] if self._raw_quote else "'\"":
            if text.startswith(quote, place):
                self._quote = quote
                return '"', place + len(quote)
            if quote.startswith(text[place : place + len(quote)]):
                return None
        if letter in "{[" or (letter == "(" and self._is_call and not self._closers):
            self._closers.append(_CLOSERS[letter])
            self._at_key = letter != "["
            return letter.replace("(", "{"), place + 1
        if [letter] == self._closers[-1:]:
            self._at_key = False
            return self._closers.pop().replace(")", "}"), place + 1
        assignment = "=" if self._in_call else ":"
        if letter in (",", assignment):
            self._at_key = letter == "," and self._closers[-1:] != ["]"]
            return letter.replace("=", ": "), place + 1
        if self._at_key and not letter.isspace() and (self._raw_quote or self._in_call):
            end = text.find(assignment, place)
            return None if end < 0 else (f'"{JSON_QUOTING.spell(text[place:end].rstrip())}"', end)
        if word := _WORD.match(text, place):
            return None if word.end() == len(text) else (KEYWORDS.get(word[0], word[0]), word.end())
        return letter, place + 1

    def _in_raw_string(self, text: str, place: int) -> Step:
        end = text.find(self._quote, place)
        if end == place:
            return self._end_string(place)
        if end < 0:
            end = start_of_partial(text, self._quote)
        return (JSON_QUOTING.spell(text[place:end]), end) if end > place else None

    def _in_string(self, text: str, place: int) -> Step:
        special = _ESCAPE_OR_QUOTE[self._quote].search(text, place)
        end = special.start() if special else len(text)
        if end > place:
            return JSON_QUOTING.spell(text[place:end]), end
        if text[place] == "\\":
            if escape := _ESCAPE.match(text, place):
                return _in_json(escape[0]), escape.end()
            return None if len(text) - place < _LONGEST_ESCAPE else ("\\\\", place + 1)
        if self._in_call and not self._at_key:
            if place + 1 == len(text):
                return None
            if text[place + 1] not in AFTER_ARGUMENT:
                return JSON_QUOTING.spell(self._quote), place + 1
        return self._end_string(place)

    def _end_string(self, place: int) -> Step:
        quote, self._quote = self._quote, ""
        return '"', place + len(quote)


def _in_json(escape: str) -> str:
    """As in Python, a backslash that begins no escape stands for itself."""
    kind = escape[1]
    if kind in '"\\/bfnrtu':
        return escape
    if kind in "xU":
        return JSON_QUOTING.spell(chr(int(escape[2:], 16)))
    return "'" if kind == "'" else JSON_QUOTING.spell(escape)
