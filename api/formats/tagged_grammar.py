"""The grammar of arguments between tags.

The lexer never steps back, and a text ends only with the tag after its closing one. So a text is one lexeme together
with both tags.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from msgspec import Struct

from heddle.api.formats.arguments import ArgumentType, ArgumentTypes
from heddle.api.formats.literals import LiteralWriter, PythonGrammar
from heddle.api.structured.keywords import OUTWARD_KEYWORDS, Schema
from heddle.api.structured.lark_json import ANY, Member, Objects, Size
from heddle.api.structured.loose import CONTRADICTION, Parts, looks_within
from heddle.api.structured.patterns import Content, Language, Quoting, escaped_terminal, literal
from heddle.api.structured.strings import content_within

_ANY_TEXT = "TEXT"
_BRACKETS = {"array": "[", "object": "{"}


class Tags(Protocol):
    """As `TaggedArguments` has them."""

    @property
    def before_key(self) -> str: ...
    @property
    def before_value(self) -> tuple[str, ...]: ...
    @property
    def before_other_value(self) -> tuple[str, ...]: ...
    @property
    def after_value(self) -> tuple[str, ...]: ...
    @property
    def end(self) -> str: ...


class _Value(Struct, frozen=True):
    text: Content | None
    other: str = ""  # the name of a rule, for what is no string


class _TaggedMembers(Objects):
    def __init__(self, grammar: "TaggedGrammar", tags: Tags) -> None:
        super().__init__(grammar)
        self.tags = tags
        self.quoting = Quoting(tags.after_value[0].strip(), has_escapes=False)
        self.opening = literal(tags.before_key)
        ends = "".join(rf"\x{{{ord(each[0]):x}}}" for each in tags.before_value + tags.before_other_value)
        self.any_key = grammar.named(rf"/[^\n<>{ends}]+/", is_terminal=True)
        self._values = {ANY: _Value(Content(_ANY_TEXT), ANY if tags.before_other_value else "")}

    def value(self, value: _Value) -> str:
        """A name for it, as a property has."""
        self._values[repr(value)] = value
        return repr(value)

    def input_in(self, language: Language) -> str:
        return self.value(_Value(language(self.quoting)))

    def keys(self, names: list[str]) -> str:
        return self._grammar.any_of(names)

    def keys_matching(self, pattern: str) -> str:
        return self._grammar.named(f"{self.any_key} & {escaped_terminal(pattern, '', self.quoting)}", is_terminal=True)

    def _empty(self) -> str:
        return literal(self.tags.end)

    def _map(self, members: list[Member], size: Size) -> str:
        return self._members([], members, size)

    def _after_key(self, member: str, may_close: str, may_go_on: str) -> Callable[[str], str]:
        tags = self.tags
        ways_on = [(tags.end, tags.before_key, "", may_close), (tags.before_key, tags.end, f"{member}::_", may_go_on)]

        @functools.cache
        def rule_for(value: str) -> str:
            choices = []
            for opener, rival, further, condition in ways_on:
                for spelling, needs_choice in self._spellings(self._values[value], opener, rival):
                    when = f"and({may_close}, {may_go_on})" if needs_choice else condition
                    choices.append(f"{spelling} {further} %if {when}")
            name = self._grammar.new_name()
            self._grammar.add(f"{name}::_: " + "\n    | ".join(choices))
            return name

        return rule_for

    def _spellings(self, value: _Value, opener: str, rival: str) -> Iterator[tuple[str, bool]]:
        """From the key's end up to and with the `opener`. Each says whether the `rival` has to be allowed there too.

        Where it is not, a text may not even begin the rival after a closing tag. A model that leaves out a required
        argument is then led to write it, and does not run on with the tags as its text.
        """
        tags = self.tags
        before_text = self._grammar.any_of(list(tags.before_value))
        ending = self._endings(tags.after_value, opener)
        if value.other:
            before_other = self._grammar.any_of(list(tags.before_other_value or tags.before_value))
            yield f"{before_other} {value.other} {ending}", False
        if value.text and not value.text.is_terminal:
            yield f"{before_text} {value.text.lark} {ending}", False
        elif value.text:
            if value.text.lark != _ANY_TEXT:  # the reader takes the longest closing tag, which would shorten the text
                ending = self._endings(_longest(tags.after_value), opener)
            any_ending = f"({self._endings(tags.after_value, opener)} | {self._endings(tags.after_value, rival)})"
            text = f"(({value.text.lark}) {ending}) & ~(TEXT {any_ending} /(?s:.+)/)"
            turn = self._endings(tags.after_value, _telling_start(rival, opener))
            yield f"{before_text} {self._grammar.named(text, is_terminal=True)}", True
            yield f"{before_text} {self._grammar.named(f'{text} & ~(TEXT {turn} TEXT)', is_terminal=True)}", False

    def _endings(self, closings: tuple[str, ...], opener: str) -> str:
        return self._grammar.any_of([closing + opener for closing in closings])


def _telling_start(text: str, other: str) -> str:
    """The shortest that the other does not share."""
    return next(text[:length] for length in range(1, len(text) + 1) if not other.startswith(text[:length]))


def _longest(closings: tuple[str, ...]) -> tuple[str, ...]:
    """Those that are not the end of another."""
    return tuple(each for each in closings if not any(other != each and other.endswith(each) for other in closings))


class TaggedGrammar(PythonGrammar):
    arguments: _TaggedMembers

    def __init__(self, tags: Tags) -> None:
        super().__init__()
        self.arguments = _TaggedMembers(self, tags)


class TaggedWriter(LiteralWriter):
    _grammar: TaggedGrammar

    def __init__(self, schema: dict[str, Any], grammar: TaggedGrammar, strict: bool) -> None:
        super().__init__(schema, grammar, strict)
        self._types: dict[str | None, ArgumentType] = {}

    def types(self) -> ArgumentTypes:
        self.write()
        listed = {name: each for name, each in self._types.items() if name is not None}
        return ArgumentTypes(listed, self._types.get(None, ArgumentType()))

    def _argument(self, name: str | None, schemas: list[Schema]) -> str:
        members = self._grammar.arguments
        texts, others = self._texts_and_others(self._options(list(self._satisfiable(schemas))))
        if not texts and not others:
            self._let_pass(CONTRADICTION)
            texts, others = self._texts_and_others([[]])
        text = _ANY_TEXT if _ANY_TEXT in texts else " | ".join(texts)
        outward = [[_outward(part) for part in parts] for parts in others]
        brackets = ""
        if texts and not members.tags.before_other_value:
            if text == _ANY_TEXT:  # which also spells the other values, and the reader can check those outwardly
                others = [parts for parts in others if self._strict and looks_within(parts) and _brackets_of(parts)]
                others = [
                    [{"type": [each for each in _BRACKETS if each in parts[0]["type"]]}, *parts] for parts in others
                ]
            if brackets := "".join(sorted({bracket for parts in others for bracket in _brackets_of(parts)})):
                text = f"({text}) & ~(({' | '.join(map(literal, brackets))}) TEXT)"
        self._note(name, ArgumentType(bool(texts), brackets, outward))
        choices = " | ".join(dict.fromkeys(choice for parts in others for choice in self._choices(parts)))
        return members.value(_Value(Content(text) if texts else None, choices and self._grammar.named(choices)))

    def _texts_and_others(self, options: list[Parts]) -> tuple[list[str], list[Parts]]:
        """A terminal for each option's strings, and its other values. Their first part lists their types."""
        texts = []
        others = []
        for parts in options:
            types, values = self._types_and_values(parts)
            if types - {"string"}:
                others.append([{"type": sorted(types - {"string"})}, *parts])
            if "string" in types and values:
                texts.append(self._grammar.any_of([value for value in values if isinstance(value, str)]))
            elif "string" in types:
                rules = self._scalar_rules("string", parts)
                texts.append(content_within(rules, self._grammar.arguments.quoting).lark if rules else _ANY_TEXT)
        return texts, others

    def _note(self, name: str | None, new: ArgumentType) -> None:
        """A key may have a type in each option of a union."""
        if (old := self._types.get(name)) and old != new:
            textual = [each for each in (old, new) if each.may_be_text]
            brackets = "".join(each for each in "[{" if all(each in other.brackets for other in textual))
            new = ArgumentType(bool(textual), brackets, old.others + new.others)
        self._types[name] = new


def _outward(part: dict[str, Any]) -> dict[str, Any]:
    return {keyword: part[keyword] for keyword in OUTWARD_KEYWORDS if keyword in part}


def _brackets_of(parts: Parts) -> list[str]:
    return [bracket for kind, bracket in _BRACKETS.items() if kind in parts[0]["type"]]
