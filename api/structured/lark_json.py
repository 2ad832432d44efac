"""JSON's syntax in Lark, with objects whose properties come in any order.

llguidance's own grammar for a schema fixes the order, so a model that wrote a later property could never add an earlier
one. Here an object is a parametric rule, whose 64 bits say which properties have been written.
"""

import json

from msgspec import Struct

from heddle.api.structured.patterns import literal

# Whitespace is bounded, since a model that may write it without end often does.
GAP = r"\x20|\n[\x20\t]{0,40}"
_CHARACTER = (
    r'[^"\\\x00-\x1f]|\\["\\\/bfnrt]'
    r"|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_TERMINALS = f"""GAP: /{GAP}/
OPEN_OBJECT: "{{" GAP?
CLOSE_OBJECT: GAP? "}}"
OPEN_ARRAY: "[" GAP?
CLOSE_ARRAY: GAP? "]"
COMMA: GAP? "," GAP?
COLON: GAP? ":" GAP?
STRING: /"({_CHARACTER})*"/
INTEGER: /-?(0|[1-9][0-9]*)/
NUMBER: INTEGER /(\\.[0-9]+)?([eE][+-]?[0-9]+)?/
BOOLEAN: "true" | "false"
NULL: "null"
any: STRING | NUMBER | BOOLEAN | NULL | OPEN_ARRAY (any (COMMA any)*)? CLOSE_ARRAY
    | OPEN_OBJECT (STRING COLON any (COMMA STRING COLON any)*)? CLOSE_OBJECT"""
ANY = "any"

_BITS = 64
_MAX_KINDS = 256  # of values, among the properties that have no bit. Each widens the parser's rows


class Property(Struct, frozen=True):
    name: str
    value: str  # the name of a rule
    is_required: bool


class Size(Struct, frozen=True):
    least: int = 0
    most: int | None = None


class JsonGrammar:
    """Its methods return the right side of a rule."""

    def __init__(self) -> None:
        self._lines = [_TERMINALS]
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
        """Models write what is not ASCII either as it is or in escapes."""
        spellings = dict.fromkeys(json.dumps(text, ensure_ascii=escape) for text in texts for escape in (False, True))
        choices = " | ".join(map(literal, spellings))
        return choices if len(spellings) == 1 else self.named(choices, is_terminal=True)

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

    def object(self, properties: list[Property], others: list[str], size: Size) -> str:
        """`others` are whole members, with keys that are not listed."""
        if size.most == 0 or not (properties or others):
            return "OPEN_OBJECT CLOSE_OBJECT"
        if not properties:
            member = self.named(" | ".join(others))
            return f"OPEN_OBJECT ({_sequence(member, size)}){'?' * (not size.least)} CLOSE_OBJECT"
        may_be_empty = not size.least and not any(each.is_required for each in properties)
        return f"OPEN_OBJECT {self._members(properties, others, size)}" + " | OPEN_OBJECT CLOSE_OBJECT" * may_be_empty

    def _members(self, properties: list[Property], others: list[str], size: Size) -> str:
        """Where the bits run out, the last required properties keep their order, and optional ones may repeat."""
        required = [each for each in properties if each.is_required]
        optional = [each for each in properties if not each.is_required]
        bits = _BITS if len(required) <= _BITS else _BITS - len(required).bit_length()
        marked = [*required, *optional][:bits]
        counted = required[bits:]
        repeatable = [*others, *self._grouped(optional[max(bits - len(required), 0) :])]
        counter = f"[{bits}:{_BITS}]"
        member, after = self.new_name(), self.new_name()

        choices = [f"{self._member(each)} {after}::set_bit({n}) %if bit_clear({n})" for n, each in enumerate(marked)]
        choices += [
            f"{self._member(each)} {after}::incr({counter}) %if eq({counter}, {n})" for n, each in enumerate(counted)
        ]
        choices += [f"{each} {after}::_" for each in repeatable]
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
        self.add(
            f"{member}::_: " + "\n    | ".join(choices),
            f"{after}::_: CLOSE_OBJECT %if {may_close}\n    | COMMA {member}::_ %if {may_go_on}",
        )
        return f"{member}::0"

    def _member(self, each: Property) -> str:
        return f"{self.strings([each.name])} COLON {each.value}"

    def _grouped(self, properties: list[Property]) -> list[str]:
        """Properties with the same kind of value share one lexeme."""
        names: dict[str, list[str]] = {}
        for each in properties:
            has_room = each.value in names or len(names) < _MAX_KINDS
            names.setdefault(each.value if has_room else ANY, []).append(each.name)
        return [f"{self.strings(keys)} COLON {value}" for value, keys in names.items()]


def _sequence(item: str, size: Size) -> str:
    """At least one item."""
    if size.most == 1:
        return item
    return f"{item} (COMMA {item}){{{max(size.least - 1, 0)},{'' if size.most is None else size.most - 1}}}"
