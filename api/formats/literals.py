"""Arguments in two notations that are close to JSON: Python's and Gemma's."""

import functools
import json
import re
from typing import Any

from heddle.api.engine.types import Tool
from heddle.api.formats.arguments import ArgumentReader, Arguments, ArgumentTypes, to_json
from heddle.api.formats.literal_reader import AFTER_ARGUMENT, LiteralReader
from heddle.api.structured.json_schema import notation_rule
from heddle.api.structured.keywords import Schema
from heddle.api.structured.lark_json import UNICODE_ESCAPE, JsonGrammar, Objects, Property, Size
from heddle.api.structured.loose import Parts, SchemaWriter
from heddle.api.structured.patterns import JSON_QUOTING, Quoting, escaped_terminal, literal
from heddle.api.structured.strings import content_within, is_translatable
from heddle.core.tokenization.markup import Piece

# Templates write a value with Jinja's `string` as often as with `tojson`, so models have seen both spellings.
_SHARED_WORDS = r"""BOOLEAN: "true" | "false" | "True" | "False"
NULL: "null" | "None"
BARE_KEY: /[^\s:=,(){}\[\]<"']+( [^\s:=,(){}\[\]<"']+)*/
"""
_PYTHON_WORDS = rf"""{_SHARED_WORDS}
ESCAPE: /\\[^xuU]|\\x[0-9a-fA-F]{{2}}|\\U000[1-9a-fA-F][0-9a-fA-F]{{4}}|{UNICODE_ESCAPE}/
STRING: "'" (/[^'\\]/ | ESCAPE)* "'" | "\"" (/[^"\\]/ | ESCAPE)* "\""
KEY: STRING
"""
# Some templates escape nothing in an argument's own string, so there a quote may be part of the text.
_CALL_WORDS = rf"""INNER: /[^'"\\]/ & ~({" | ".join(map(literal, AFTER_ARGUMENT))}) | ESCAPE
ARGUMENT_STRING: "'" (/[^'\\]/ | ESCAPE | "'"+ (INNER | "\""))* "'"+
    | "\"" (/[^"\\]/ | ESCAPE | "\""+ (INNER | "'"))* "\""+
ARGUMENT_KEY: BARE_KEY | STRING
OPEN_CALL: "(" GAP?
CLOSE_CALL: /(\n[\x20\t]{{0,40}})?\)/
NEXT_ARGUMENT: "," GAP?
EQUALS: /\x20?=\x20?/
"""


class PythonArguments(Arguments, frozen=True):
    """`(city="Oslo", days=2)`"""

    @property
    def openers(self) -> list[str]:
        return ["("]

    def rule(self, tool: Tool) -> str:
        return notation_rule(tool, _CallGrammar, _CallWriter)

    def reader(self, types: ArgumentTypes) -> ArgumentReader:
        return LiteralReader(is_call=True)

    def write(self, arguments: dict[str, Any]) -> list[Piece]:
        def spelled(key: str, value: Any) -> str:
            text = to_json(value) if isinstance(value, str | list | dict) else str(value)
            return f"{key if _needs_no_quotes(key, '=') else to_json(key)}={text}"

        return [Piece(f"({', '.join(spelled(key, value) for key, value in arguments.items())})")]


class GemmaArguments(Arguments, frozen=True):
    """`{city:<|"|>Oslo<|"|>,days:2}`. Keys need no quotes, and a string has no escapes."""

    quote: str

    @property
    def markers(self) -> list[str]:
        return [self.quote]

    def rule(self, tool: Tool) -> str:
        return notation_rule(tool, functools.partial(_GemmaGrammar, self.quote), LiteralWriter)

    def reader(self, types: ArgumentTypes) -> ArgumentReader:
        return LiteralReader(self.quote)

    def write(self, arguments: dict[str, Any]) -> list[Piece]:
        return self._pieces(arguments)

    def _pieces(self, value: Any) -> list[Piece]:
        if isinstance(value, str):
            return [Piece(self.quote, is_markup=True), Piece(value), Piece(self.quote, is_markup=True)]
        if isinstance(value, list):
            return _bracketed("[]", list(map(self._pieces, value)))
        if isinstance(value, dict):
            keys = ([Piece(key)] if _needs_no_quotes(key, ":") else self._pieces(key) for key in value)
            members = zip(keys, map(self._pieces, value.values()), strict=True)
            return _bracketed("{}", [[*key, Piece(":"), *item] for key, item in members])
        return [Piece(to_json(value))]


def _bracketed(brackets: str, items: list[list[Piece]]) -> list[Piece]:
    within = [piece for item in items for piece in (Piece(","), *item)]
    return [Piece(brackets[0]), *within[1:], Piece(brackets[1])]


def _needs_no_quotes(key: str, assignment: str) -> bool:
    """Whether the reader gets it back."""
    return bool(re.fullmatch(rf"""[^\s,(){{}}\[\]<"'{assignment}]([^{assignment}]*[^\s{assignment}])?""", key))


class LiteralWriter(SchemaWriter):
    def _scalar_rules(self, name: str, parts: Parts) -> Parts:
        rules = super()._scalar_rules(name, parts)
        kept = [rule for rule in rules if "pattern" not in rule or is_translatable(rule)]
        if kept != rules:
            self._let_pass("a `pattern` with word boundaries or the flag x")
        return kept


class _CallWriter(LiteralWriter):
    def _argument(self, name: str | None, schemas: list[Schema]) -> str:
        value = self._value(schemas)
        return "ARGUMENT_STRING" if value == "STRING" else value


class _LiteralGrammar(JsonGrammar):
    """Spells out what JSON's grammar leaves to llguidance."""

    def string_within(self, rules: list[dict[str, Any]]) -> str:
        return self.string_in(functools.partial(content_within, rules))

    def constants(self, values: list[Any]) -> str:
        return " | ".join(map(self._constant, values))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self.strings([value])
        if isinstance(value, list):
            return self.named(self.array(list(map(self._constant, value)), None, Size(len(value), len(value))))
        if isinstance(value, dict):
            properties = [Property(key, self._constant(item), is_required=True) for key, item in value.items()]
            return self.named(self.objects.rule(properties, [], Size()))
        return self.any_of([json.dumps(value), repr(value)])


class PythonGrammar(_LiteralGrammar):
    """Values as Python or JSON writes them."""

    quotings = (JSON_QUOTING, Quoting("'"))

    def __init__(self) -> None:
        super().__init__(_PYTHON_WORDS)


class _BareKeys(Objects):
    assignment = ":"

    def keys(self, names: list[str]) -> str:
        bare = [literal(name) for name in names if _needs_no_quotes(name, self.assignment)]
        return self._grammar.named(" | ".join([*bare, super().keys(names)]), is_terminal=True)

    def keys_matching(self, pattern: str) -> str:
        bare = escaped_terminal(pattern, "", Quoting(self.assignment, has_escapes=False))
        return self._grammar.named(f"BARE_KEY & {bare} | {super().keys_matching(pattern)}", is_terminal=True)


class _KeywordArguments(_BareKeys):
    assignment = "="
    opening = "OPEN_CALL"
    closing = "CLOSE_CALL"
    comma = "NEXT_ARGUMENT"
    colon = "EQUALS"
    any_key = "ARGUMENT_KEY"


class _CallGrammar(PythonGrammar):
    def __init__(self) -> None:
        super().__init__()
        self.add(_CALL_WORDS)
        self.arguments = _KeywordArguments(self)


class _GemmaGrammar(_LiteralGrammar):
    def __init__(self, quote: str) -> None:
        mark = literal(quote)
        super().__init__(f"{_SHARED_WORDS}STRING: {mark} (TEXT & ~(TEXT {mark} TEXT)) {mark}\nKEY: BARE_KEY | STRING")
        self.quotings = (Quoting(quote, has_escapes=False),)
        self.arguments = self.objects = _BareKeys(self)
