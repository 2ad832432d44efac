"""A custom tool's regex or Lark grammar, carried over to the string that holds its input."""

import graphlib
import itertools
import json
import re

from heddle.api.engine.types import Shape
from heddle.api.structured.lark_json import JsonGrammar
from heddle.api.structured.patterns import Content, Quoting, escaped_literal, escaped_rule, escaped_terminal, may_hold
from heddle.core.sampling.grammar import GrammarError

_STRING = r'"(?:\\.|[^"\\\n])*"'
_WORD = re.compile(
    rf"""[ \t\r]+ | (?://|\#)[^\n]*
    | (?P<word>-> | {_STRING}\ *\.\.\ *{_STRING} | {_STRING}i? | /(?:\\.|[^/\\])+/[imslux]*
        | ~\ *\d+(?:\ *\.\.\ *\d+)? | \{{[\d, ]+\}} | %?\w+(?:-\w+)* | .)""",
    re.VERBOSE | re.DOTALL,
)
_HEAD = re.compile(r"[?!]*([\w-]+)(\.-?\d+)?:")  # with any priority, which changes no text
_OPERATOR = re.compile(r"[()\[\]|*+?]|~ *\d.*|\{.+\}")
# Lark's `common` terminals that hold characters which JSON escapes. The others are imported as they are.
_COMMON = {
    "CR": r"/\r/",
    "LF": r"/\n/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"(\\.|[^"\\])*"/',
    "SH_COMMENT": r"/#.*/",
    "SQL_COMMENT": r"/--.*/",
    "CPP_COMMENT": r"/\/\/.*/",
    "C_COMMENT": r"/\/\*([^*]|\*+[^*\/])*\*+\//",
}
_IGNORED = "%IGNORE"  # stands among the definitions, under a name that none can have


def input_content(shape: Shape, grammar: JsonGrammar, quoting: Quoting) -> Content:
    """Adds the rules that it needs to the grammar. Raises GrammarError if the shape cannot be carried over."""
    if shape.kind not in ("regex", "grammar") or not isinstance(shape.value, str):
        raise GrammarError("a custom tool's input has a regex or a Lark grammar")
    if shape.kind == "regex":
        return Content(escaped_terminal(shape.value, "", quoting))
    return _LarkGrammar(shape.value, grammar, quoting).content()


class _LarkGrammar:
    def __init__(self, text: str, grammar: JsonGrammar, quoting: Quoting) -> None:
        self._grammar = grammar
        self._quoting = quoting
        self._definitions: dict[str, list[str]] = {}  # the words on the right side of each rule and terminal
        self._imports: dict[str, str] = {}  # by local name
        for statement in _statements(text):
            self._read(statement)
        self._new_names = {name: grammar.new_name() for name in [*self._definitions, *self._imports]}
        self._rule_names = self._names_that_stay_rules()

    def content(self) -> Content:
        if self._rule_names and not self._quoting.has_escapes:
            for words in self._definitions.values():
                if self._may_hold(words, [self._quoting.quote[0]]):
                    raise GrammarError("a terminal could take in the marker that ends the input")
        self._grammar.add(*(f"%import common.{common} -> {self._name(name)}" for name, common in self._imports.items()))
        for name, words in self._definitions.items():
            self._grammar.add(f"{self._name(name)}: {' '.join(self._translate(word, name) for word in words)}")
        return Content(f"({self._name('start')} {self._gap()})", is_terminal=not self._rule_names)

    def _may_hold(self, words: list[str], characters: list[str]) -> bool:
        return any(may_hold(*pattern, characters) for pattern in filter(None, map(_pattern, words)))

    def _read(self, words: list[str]) -> None:
        if words[0] == "%ignore":
            earlier = self._definitions.get(_IGNORED)
            self._definitions[_IGNORED] = [*earlier, "|", *words[1:]] if earlier else words[1:]
        elif words[:2] == ["%import", "common"]:
            names = [word for word in words[2:] if word.isidentifier()]
            for common, name in [(names[0], names[-1])] if names and "->" in words else zip(names, names, strict=True):
                if common in _COMMON:
                    self._definitions[name] = [_COMMON[common]]
                else:
                    self._imports[name] = common
        elif head := _HEAD.match("".join(words)):
            body = words[words.index(":") + 1 :]
            pairs = itertools.pairwise(["", *body])  # an alias only names a node of the parse tree
            self._definitions[head[1]] = [word for before, word in pairs if "->" not in (before, word)]
        else:
            raise GrammarError(f"{' '.join(words):.100} cannot be enforced")

    def _names_that_stay_rules(self) -> set[str]:
        """A grammar without recursion becomes one terminal, which is exact and makes the fastest masks."""
        uses = {name: set(words) & self._definitions.keys() for name, words in self._definitions.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
        except graphlib.CycleError:
            terminals = {name: used for name, used in uses.items() if _is_terminal(name)}
            rules = set(uses) - set(terminals)
            for name in graphlib.TopologicalSorter(terminals).static_order():
                if uses[name] & rules or self._may_hold(self._definitions[name], self._quoting.escaped):
                    rules.add(name)
            return rules
        return set()

    def _name(self, name: str) -> str:
        if name not in self._new_names:
            raise GrammarError(f"{name:.100} cannot be enforced")
        return self._new_names[name] if name in self._rule_names else self._new_names[name].upper()

    def _gap(self) -> str:
        return f"{self._name(_IGNORED)}*" if _IGNORED in self._definitions else ""

    def _translate(self, word: str, owner: str) -> str:
        if _OPERATOR.fullmatch(word):
            return word
        if pattern := _pattern(word):
            if owner in self._rule_names and may_hold(*pattern, self._quoting.escaped):
                lark = escaped_rule(*pattern, self._quoting)
            else:
                lark = self._grammar.named(escaped_terminal(*pattern, self._quoting), is_terminal=True)
        elif word.startswith('"'):
            lark = escaped_literal(_text(word), self._quoting)
        else:
            lark = self._name(word)
            if not _is_terminal(word):
                return lark
        return lark if _is_terminal(owner) else f"({self._gap()} {lark})"


def _statements(text: str) -> list[list[str]]:
    statements: list[list[str]] = []
    line: list[str] = []
    for word in [*(match["word"] for match in _WORD.finditer(text) if match["word"]), "\n"]:
        if word != "\n":
            line.append(word)
        elif line:
            if line[0] == "|" and statements:
                statements[-1] += line
            else:
                statements.append(line)
            line = []
    return statements


def _is_terminal(name: str) -> bool:
    return name.isupper()


def _pattern(word: str) -> tuple[str, str] | None:
    """The regex and its flags, if the word is one, or a range, or a string in either case."""
    if word.startswith("/") and len(word) > 1:
        pattern, _, flags = word[1:].rpartition("/")
        return pattern, flags
    if ends := re.fullmatch(rf"({_STRING}) *\.\. *({_STRING})", word):
        return f"[{_quoted(ends[1])}-{_quoted(ends[2])}]", ""
    if word.startswith('"') and word.endswith("i"):
        return _quoted(word[:-1]), "i"
    return None


def _quoted(string: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in _text(string))


def _text(string: str) -> str:
    """Lark's strings are JSON's, but for `\\xHH`."""
    as_json = re.sub(r"\\x|\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], string)
    return str(json.loads(as_json, strict=False))
