"""JSON's syntax in Lark, with objects whose properties come in any order. Other notations of values derive from it.

llguidance's own grammar for a schema fixes the order, so a model that wrote a later property could never add an earlier
one. Here an object is a parametric rule, whose 64 bits say which properties have been written.
"""

import json
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from heddle.api.structured.exact import json_rule
from heddle.api.structured.patterns import JSON_QUOTING, Content, Language, Quoting, escaped_terminal, literal

# Whitespace is bounded, since a model that may write it without end often does.
GAP = r"\x20|\n[\x20\t]{0,40}"
UNICODE_ESCAPE = r"\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
LEAF_OPTIONS = {  # for a value that llguidance's own grammar writes
    "whitespace_flexible": False,
    "item_separator": f",({GAP})?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_STRUCTURE = f"""GAP: /{GAP}/
TEXT: /(?s:.*)/
OPEN_OBJECT: "{{" GAP?
CLOSE_OBJECT: GAP? "}}"
OPEN_ARRAY: "[" GAP?
CLOSE_ARRAY: GAP? "]"
COMMA: GAP? "," GAP?
COLON: GAP? ":" GAP?
INTEGER: /-?(0|[1-9][0-9]*)/
NUMBER: INTEGER /(\\.[0-9]+)?([eE][+-]?[0-9]+)?/
any: STRING | NUMBER | BOOLEAN | NULL | OPEN_ARRAY (any (COMMA any)*)? CLOSE_ARRAY
    | OPEN_OBJECT (KEY COLON any (COMMA KEY COLON any)*)? CLOSE_OBJECT"""
_WORDS = rf"""STRING: /"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|{UNICODE_ESCAPE})*"/
KEY: STRING
BOOLEAN: "true" | "false"
NULL: "null"
"""
ANY = "any"

_BITS = 64
_MAX_KINDS = 256  # of values, among the properties that have no bit. Each widens the parser's rows
MAX_EXACT_PROPERTIES = _MAX_KINDS  # in an object with more, some may take any value


class Property(Struct, frozen=True):
    name: str
    value: str  # the name of a rule
    is_required: bool


class Member(Struct, frozen=True):
    keys: str  # a terminal
    value: str


class Size(Struct, frozen=True):
    least: int = 0
    most: int | None = None


class JsonGrammar:
    """Its methods return the right side of a rule."""

    quotings: tuple[Quoting, ...] = (JSON_QUOTING,)

    def __init__(self, words: str = _WORDS) -> None:
        """`words` defines the terminals STRING, KEY, BOOLEAN and NULL."""
        self.objects = Objects(self)
        self.arguments = self.objects  # the outermost object
        self._lines = [_STRUCTURE, words]
        self._names: dict[str, str] = {}  # by right side
        self._count = 0

    def inline(self, start: str) -> str:
        return "\n".join(["%lark {", f"start: {start}", *self._lines, "}"])

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def add(self, *lines: str) -> None:
        self._lines += lines

    def named(self, right_side: str, is_terminal: bool = False) -> str:
        if right_side.isidentifier():
            return right_side
        if right_side not in self._names:
            name = self._names[right_side] = self.new_name().upper() if is_terminal else self.new_name()
            self.add(f"{name}: {right_side}")
        return self._names[right_side]

    def strings(self, texts: list[str]) -> str:
        """A terminal. Models write what is not ASCII either as it is or in escapes."""
        spellings = [each.quote + each.spell(text) + each.quote for each in self.quotings for text in texts]
        return self.any_of(spellings + [json.dumps(text) for text in texts if JSON_QUOTING in self.quotings])

    def any_of(self, spellings: list[str]) -> str:
        """A terminal."""
        choices = dict.fromkeys(map(literal, spellings))
        return self.named(" | ".join(choices), is_terminal=True) if len(choices) > 1 else next(iter(choices))

    def string_in(self, language: Language) -> str:
        return " | ".join(self._quoted(language(quoting), quoting) for quoting in self.quotings)

    def string_within(self, rules: list[dict[str, Any]]) -> str:
        """Each rule is one of a schema's keywords for strings."""
        return self.named(json_rule({"type": "string", "allOf": rules}, LEAF_OPTIONS))

    def constants(self, values: list[Any]) -> str:
        return self.named(json_rule({"enum": values}, LEAF_OPTIONS))

    def array(self, first: list[str], rest: str | None, size: Size) -> str:
        """`size` has to be one that the items can reach."""
        first = first[: size.most]
        most = None if size.most is None else size.most - len(first)
        items = ""
        if rest and most != 0:
            items = _sequence(rest, Size(size.least - len(first), most))
        for index in reversed(range(len(first))):
            further = f"(COMMA {self.named(items)}){'?' * (size.least <= index + 1)}" if items else ""
            items = f"{first[index]} {further}"
        return f"OPEN_ARRAY ({items}){'?' * (not size.least)} CLOSE_ARRAY" if items else "OPEN_ARRAY CLOSE_ARRAY"

    def _quoted(self, content: Content, quoting: Quoting) -> str:
        quote = literal(quoting.quote)
        is_raw = content.is_terminal and not quoting.has_escapes
        within = f"({content.lark}) & ~(TEXT {quote} TEXT)" if is_raw else content.lark
        return self.named(f"{quote} ({within}) {quote}", content.is_terminal)


class Objects:
    """How an object is punctuated."""

    opening = "OPEN_OBJECT"
    closing = "CLOSE_OBJECT"
    comma = "COMMA"
    colon = "COLON"
    any_key = "KEY"

    def __init__(self, grammar: JsonGrammar) -> None:
        self._grammar = grammar

    def keys(self, names: list[str]) -> str:
        """A terminal, as is the next."""
        return self._grammar.strings(names)

    def keys_matching(self, pattern: str) -> str:
        keys = self._grammar.string_in(lambda quoting: Content(escaped_terminal(pattern, "", quoting)))
        return self._grammar.named(keys, is_terminal=True)

    def input_in(self, language: Language) -> str:
        """A value that is one of these strings."""
        return self._grammar.named(self._grammar.string_in(language))

    def rule(self, properties: list[Property], others: list[Member], size: Size) -> str:
        """`others` have keys that are not listed."""
        if size.most == 0 or not (properties or others):
            return self._empty()
        may_be_empty = not size.least and not any(each.is_required for each in properties)
        members = self._members(properties, others, size) if properties else self._map(others, size)
        return f"{self.opening} {members}" + f" | {self._empty()}" * may_be_empty

    def _empty(self) -> str:
        return f"{self.opening} {self.closing}"

    def _map(self, members: list[Member], size: Size) -> str:
        member = self._grammar.named(" | ".join(f"{each.keys} {self.colon} {each.value}" for each in members))
        return f"{_sequence(member, size, self.comma)} {self.closing}"

    def _members(self, properties: list[Property], others: list[Member], size: Size) -> str:
        """Where the bits run out, the last required properties keep their order, and optional ones may repeat."""
        required = [each for each in properties if each.is_required]
        optional = [each for each in properties if not each.is_required]
        bits = _BITS if len(required) <= _BITS else _BITS - len(required).bit_length()
        marked = [*required, *optional][:bits]
        counted = required[bits:]
        repeatable = [*others, *self._grouped(optional[max(bits - len(required), 0) :])]
        counter = f"[{bits}:{_BITS}]"

        may_close = f"is_ones([0:{min(len(required), bits)}])" if required else "true"
        may_go_on = "true"
        if counted:
            may_close = f"and({may_close}, eq({counter}, {len(counted)}))"
        if not repeatable:
            may_go_on = f"not({may_close})" if counted else f"not(is_ones([0:{len(marked)}]))"
        if not repeatable and not counted:
            if 1 < size.least <= min(len(marked), _BITS - 1):
                may_close = f"and({may_close}, bit_count_ge(_, {size.least}))"
            if size.most is not None and not required and size.most < len(marked):
                may_go_on = f"bit_count_lt(_, {size.most})"

        member = self._grammar.new_name()
        after_key = self._after_key(member, may_close, may_go_on)
        choices = [
            f"{self.keys([each.name])} {after_key(each.value)}::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(marked)
        ]
        choices += [
            f"{self.keys([each.name])} {after_key(each.value)}::incr({counter}) %if eq({counter}, {count})"
            for count, each in enumerate(counted)
        ]
        choices += [f"{each.keys} {after_key(each.value)}::_" for each in repeatable]
        self._grammar.add(f"{member}::_: " + "\n    | ".join(choices))
        return f"{member}::0"

    def _after_key(self, member: str, may_close: str, may_go_on: str) -> Callable[[str], str]:
        """Gives for a value all that follows its key. That ends in the name of a rule which takes the bits."""
        after = self._grammar.new_name()
        self._grammar.add(f"{after}::_: {self.closing} %if {may_close}\n    | {self.comma} {member}::_ %if {may_go_on}")
        return lambda value: f"{self.colon} {value} {after}"

    def _grouped(self, properties: list[Property]) -> list[Member]:
        """Properties with the same kind of value share one lexeme."""
        names: dict[str, list[str]] = {}
        for each in properties:
            has_room = each.value in names or len(names) < _MAX_KINDS
            names.setdefault(each.value if has_room else ANY, []).append(each.name)
        return [Member(self.keys(keys), value) for value, keys in names.items()]


def _sequence(item: str, size: Size, comma: str = "COMMA") -> str:
    """At least one item."""
    if size.most == 1:
        return item
    return f"{item} ({comma} {item}){{{max(size.least - 1, 0)},{'' if size.most is None else size.most - 1}}}"
