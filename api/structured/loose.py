"""The grammar of a tool that is not strict. It lets pass what cannot be enforced, or what no value could fit."""

import functools
import json
from typing import Any

from heddle.api.structured.exact import json_rule, problem_with
from heddle.api.structured.keywords import (
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    TYPES,
    Schema,
    listed_values,
    type_of,
    types_of,
)
from heddle.api.structured.lark_json import ANY, GAP, JsonGrammar, Property, Size
from heddle.api.structured.normalize import normalize
from heddle.api.structured.patterns import escaped_terminal, literal, unanchored, without_look_arounds
from heddle.api.structured.recursion import make_finite
from heddle.core.sampling.grammar import GrammarError, byte_token_table

# Beyond these a value keeps only its type, or not even that. They keep the compiler and the masks within their limits.
MAX_DEPTH = 48
MAX_RULES = 5000
MAX_OPTIONS = 1000  # of the unions of one value, counted with their properties
MAX_LISTED = 10_000  # values of an enum, or optional properties of an object
MAX_MULTIPLE = 10_000  # its automaton has a state for each remainder

_LEAF_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": f",({GAP})?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_QUOTE = literal('"')
_Parts = list[dict[str, Any]]  # schemas that one value has to fit, all of them


def loose_rule(schema: dict[str, Any]) -> str:
    definitions = normalize(schema, strict=False).definitions
    make_finite(definitions)
    return _Writer(definitions).write()


class _Writer:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._grammar = JsonGrammar()
        self._rules: dict[frozenset[int], str] = {}  # by the identities of their parts
        self._depth = 0

    def write(self) -> str:
        options = [parts for parts in self._options([self._definitions["#"]]) if "object" in _types(parts)]
        return self._grammar.inline(" | ".join(self._object(parts) for parts in options or [[]]))

    def _value(self, schemas: list[Schema]) -> str:
        """The name of a rule for the values that fit all the schemas."""
        parts = self._flattened([each for each in schemas if each is not False]) or []
        key = frozenset(id(part) for part in parts if part.keys() - {"$ref", "allOf"})
        if not key:
            return ANY
        is_union = any("anyOf" in part or "oneOf" in part for part in parts)
        if not is_union and _types(parts).isdisjoint(("array", "object")):  # named by content, so that alike ones share
            return self._grammar.named(" | ".join(self._choices(parts)) or ANY)
        if key not in self._rules:
            if self._depth >= MAX_DEPTH or len(self._rules) >= MAX_RULES:
                return ANY
            name = self._rules[key] = self._grammar.new_name()
            self._depth += 1
            choices = [choice for option in self._options(list(parts)) for choice in self._choices(option)]
            self._depth -= 1
            self._grammar.add(f"{name}: {' | '.join(dict.fromkeys(choices)) or ANY}")
        return self._rules[key]

    def _flattened(self, schemas: list[Schema]) -> _Parts | None:
        """The schemas with all that their `allOf`s and `$ref`s add. None if one of them is false."""
        parts: dict[int, dict[str, Any]] = {}
        pending = schemas[::-1]
        while pending:
            if (schema := pending.pop()) is False:
                return None
            if isinstance(schema, dict) and id(schema) not in parts:
                parts[id(schema)] = schema
                pending += reversed(schema.get("allOf", []))
                if "$ref" in schema:
                    pending.append(self._definitions[schema["$ref"]])
        return list(parts.values())

    def _options(self, schemas: list[Schema]) -> list[_Parts]:
        """The parts for each way of choosing among the unions. `oneOf` is read as `anyOf`."""
        whole = self._flattened(schemas) or []
        options = []
        pending: list[tuple[_Parts, frozenset[int]]] = [(whole, frozenset())]  # with the unions that are decided
        budget = MAX_OPTIONS
        while pending:
            parts, decided = pending.pop()
            unions = (part[word] for part in parts for word in ("anyOf", "oneOf") if word in part)
            if union := next((each for each in unions if id(each) not in decided), None):
                budget -= len(union)
                for option in reversed(union if budget >= 0 else []):
                    if (chosen := self._flattened([*parts, option])) is not None:
                        pending.append((chosen, decided | {id(union)}))
            else:
                budget -= sum(min(len(part.get("properties", ())), 64) for part in parts) // 4
                options.append(parts)
            if budget < 0:
                return [whole]
        return options

    def _choices(self, parts: _Parts) -> list[str]:
        types = _types(parts)
        if values := _values(parts, types):
            texts = [value for value in values if isinstance(value, str)]
            others = [value for value in values if not isinstance(value, str)]
            if len(values) <= MAX_LISTED and (not others or _compiles(json.dumps({"enum": others}))):
                choices = [self._grammar.strings(texts)] if texts else []
                return choices + ([self._grammar.named(json_rule({"enum": others}, _LEAF_OPTIONS))] if others else [])
            types = set(map(type_of, values))
        if "number" in types:
            types.discard("integer")
        return [self._typed(name, parts) for name in TYPES if name in types]

    def _typed(self, name: str, parts: _Parts) -> str:
        if name == "object":
            return self._object(parts)
        if name == "array":
            return self._array(parts)
        keywords = {"string": STRING_KEYWORDS, "number": NUMBER_KEYWORDS, "integer": NUMBER_KEYWORDS}.get(name, ())
        rules = [{keyword: part[keyword]} for keyword in keywords for part in parts if keyword in part]
        if rules and (enforced := _enforceable(name, rules)):
            return self._grammar.named(json_rule({"type": name, "allOf": enforced}, _LEAF_OPTIONS))
        return name.upper()

    def _array(self, parts: _Parts) -> str:
        def schemas_at(index: int) -> list[Schema]:
            return [[*part.get("prefixItems", [])[index : index + 1], part.get("items", True)][0] for part in parts]

        length = max((len(part.get("prefixItems", [])) for part in parts), default=0)
        items: list[str] = []
        size = _size(parts, "minItems", "maxItems")
        for index in range(min(length, MAX_DEPTH) + 1):
            if self._flattened(schemas_at(index)) is None:
                return self._grammar.array(items, None, Size(min(size.least, len(items)), size.most))
            items.append(self._value(schemas_at(index)))
        return self._grammar.array(items[:-1], items[-1] if length <= MAX_DEPTH else ANY, size)

    def _object(self, parts: _Parts) -> str:
        required = dict.fromkeys(name for part in parts for name in part.get("required", []))
        listed = list(dict.fromkeys([*(name for part in parts for name in part.get("properties", {})), *required]))
        names = [name for index, name in enumerate(listed) if index < MAX_LISTED or name in required]
        properties = []
        for name in names:
            schemas = [_property(part, name) for part in parts]
            if name in required or self._flattened(schemas) is not None:
                properties.append(Property(name, self._value(schemas), name in required))
        size = _size(parts, "minProperties", "maxProperties")
        others = self._other_members(parts, names, is_complete=len(names) == len(listed))
        return self._grammar.object(properties, others, Size(size.least) if required else size)

    def _other_members(self, parts: _Parts, names: list[str], is_complete: bool) -> list[str]:
        """The members whose keys match a pattern, and then those with any other key."""
        keys = {pattern: _key_terminal(pattern) for part in parts for pattern in part.get("patternProperties", {})}
        taken = [self._grammar.strings(names)] if names else []
        kinds: list[tuple[str, list[Schema]]] = [("STRING", [])]
        if is_complete and all(keys.values()):
            kinds = [
                (key, [part.get("patternProperties", {}).get(pattern, True) for part in parts])
                for pattern, key in keys.items()
            ]
            kinds.append(("STRING", [part.get("additionalProperties", True) for part in parts]))
        members = []
        for key, schemas in kinds:
            if self._flattened(schemas) is not None:
                unlisted = f"({key}) & ~({' | '.join(taken)})" if taken else key
                members.append(f"{self._grammar.named(unlisted, is_terminal=True)} COLON {self._value(schemas)}")
            taken.append(key)
        return members


def _types(parts: _Parts) -> set[str]:
    return set(TYPES).intersection(*map(types_of, parts))


def _values(parts: _Parts, types: set[str]) -> list[Any]:
    """Those that every `enum` and `const` lists. Empty if there is no list, or if nothing on it fits the types."""
    lists = [{json.dumps(each): each for each in values} for part in parts if (values := listed_values(part))]
    shared = [value for text, value in lists[0].items() if all(text in other for other in lists)] if lists else []
    return [value for value in shared if type_of(value) in types]


def _size(parts: _Parts, least_keyword: str, most_keyword: str) -> Size:
    least = max((part.get(least_keyword, 0) for part in parts), default=0)
    most = min((part[most_keyword] for part in parts if most_keyword in part), default=None)
    return Size(least, most) if least <= MAX_LISTED and (most is None or least <= most) else Size()


def _property(part: dict[str, Any], name: str) -> Schema:
    rest = True if "patternProperties" in part else part.get("additionalProperties", True)
    return part.get("properties", {}).get(name, rest)


def _key_terminal(pattern: str) -> str:
    """Empty if the pattern cannot be enforced."""
    try:
        terminal = f"{_QUOTE} {escaped_terminal(unanchored(pattern))} {_QUOTE}"
        byte_token_table().compile(f"start: KEY\nKEY: {terminal}")
    except GrammarError:
        return ""
    return terminal


def _enforceable(type_name: str, rules: _Parts) -> _Parts:
    """As many of a string's or a number's rules as compile together."""

    def compile_together(some: _Parts) -> bool:
        return _compiles(json.dumps({"type": type_name, "allOf": some}))

    rules = [rule for rule in rules if abs(rule.get("multipleOf", 1)) <= MAX_MULTIPLE]
    if compile_together(rules):
        return rules
    kept: _Parts = []
    for rule in rules:
        forms = [rule, {"pattern": without_look_arounds(rule["pattern"])}] if "pattern" in rule else [rule]
        kept += [form for form in forms if compile_together([*kept, form])][:1]
    return kept


@functools.lru_cache(1024)  # lasts for one request, as the sandbox's child does
def _compiles(schema: str) -> bool:
    return not problem_with(json_rule(json.loads(schema), _LEAF_OPTIONS))
