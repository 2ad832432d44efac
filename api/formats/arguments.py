"""What every way of writing a call's arguments gives, and the plainest of them: JSON."""

import json
from typing import Any, Protocol

from msgspec import Struct

from heddle.api.engine.types import Tool
from heddle.api.structured.json_schema import arguments_rule
from heddle.core.tokenization.markup import Piece


class ArgumentType(Struct, frozen=True, omit_defaults=True):
    """What an argument may be, for a format in which a string has no quotes."""

    may_be_text: bool = True
    brackets: str = ""  # no text begins with one of these
    others: list[list[dict[str, Any]]] = []  # a text stands for another value if that fits all of one list's schemas


class ArgumentTypes(Struct, frozen=True, omit_defaults=True):
    listed: dict[str, ArgumentType] = {}
    unlisted: ArgumentType = ArgumentType()


class ArgumentReader(Protocol):
    """Turns one call's arguments into JSON as they arrive."""

    is_done: bool

    def read(self, text: str) -> tuple[str, str]:
        """The next piece of JSON, and the end of the text that has to be given again, or that follows the arguments."""


class Arguments(Struct, frozen=True, tag=True):
    """A way to write a call's arguments. Its reader reads all that its rule allows."""

    @property
    def openers(self) -> list[str]:
        """The arguments begin with one of these."""
        return ["{"]

    @property
    def markers(self) -> list[str]:
        """The texts in which a model may write special tokens."""
        return []

    def rule(self, tool: Tool) -> str:
        """The right side of a Lark rule."""
        raise NotImplementedError

    def types(self, tool: Tool) -> ArgumentTypes:
        """What the reader has to know of the schema. Like the rule, it is worked out in the sandbox."""
        return ArgumentTypes()

    def reader(self, types: ArgumentTypes) -> ArgumentReader:
        raise NotImplementedError

    def write(self, arguments: dict[str, Any]) -> list[Piece]:
        raise NotImplementedError


class JsonArguments(Arguments, frozen=True):
    """`{"city": "Oslo", "days": 2}`"""

    def rule(self, tool: Tool) -> str:
        return arguments_rule(tool)

    def reader(self, types: ArgumentTypes) -> ArgumentReader:
        return _JsonReader()

    def write(self, arguments: dict[str, Any]) -> list[Piece]:
        return [Piece(to_json(arguments))]


class _JsonReader:
    """Passes the text on as it is, and only looks for the object's end."""

    def __init__(self) -> None:
        self.is_done = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str) -> tuple[str, str]:
        for end, letter in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif letter == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = letter == "\\"
            elif letter == "{":
                self._depth += 1
            elif letter == "}":
                self._depth -= 1
                if not self._depth:
                    self.is_done = True
                    return text[:end], text[end:]
        return text, ""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def start_of_partial(text: str, *markers: str) -> int:
    """Where the longest end of `text` that begins one of the markers starts."""

    def start_for(marker: str) -> int:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        return len(text) if start < 0 else start

    return min(map(start_for, markers))
