"""Regular expressions in Rust's syntax, taken apart and rewritten."""

import functools
import json
import re
from collections.abc import Callable

from msgspec import Struct

from heddle.core.sampling.grammar import GrammarError, byte_token_table

_ESCAPE = r"\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\U.{8}|\\."
_PIECE = re.compile(
    rf"""(?P<look_around>\(\?<?[=!])
    | \(\?(?P<flags>[a-zA-Z-]+)\)
    | (?P<open>\((?:\?P?<\w+>|\?(?P<group_flags>[a-zA-Z-]*):)?)
    | (?P<close>\))
    | (?P<bar>\|)
    | (?P<repeat>[*+?]|\{{\d+(?:,\d*)?\}})\??
    | (?P<start>\^|\\A)
    | (?P<end>\$|\\[zZ])
    | (?P<boundary>\\[bB])
    | (?P<atom>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|{_ESCAPE}|.)""",
    re.VERBOSE | re.DOTALL,
)
_ANY_CHARACTER = r"[\x00-\x{10ffff}]"
_WORDS = r"[ 0-9A-Z_a-z[^\x00-\x7f]]"
_NEVER = re.compile(r"\{0+(,0+)?\}")  # a repetition that Lark refuses
_ANY_TEXT = "(?s:.*)"


class Quoting(Struct, frozen=True):
    """How a string is written: with JSON's escapes, or else as it is."""

    quote: str  # ends it
    has_escapes: bool = True

    @property
    def escaped(self) -> list[str]:
        return [self.quote, "\\", *map(chr, range(0x20))] if self.has_escapes else []

    @property
    def unescaped(self) -> str:
        """The other characters, as a set in a regex."""
        return rf"[^{self.quote}\\\x00-\x1f]" if self.has_escapes else _ANY_CHARACTER

    def spell(self, text: str) -> str:
        """As it stands between the quotes."""
        if not self.has_escapes:
            return text
        return json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"').replace(self.quote, f"\\{self.quote}")


JSON_QUOTING = Quoting('"')


class Content(Struct, frozen=True):
    """What may stand between a string's quotes."""

    lark: str
    is_terminal: bool = True


Language = Callable[[Quoting], Content]  # a set of texts, in any quoting


def literal(text: str) -> str:
    """As Lark writes it."""
    return json.dumps(text)


def escaped_literal(text: str, quoting: Quoting) -> str:
    """Lark for the text as it stands inside a string."""
    return literal(quoting.spell(text))


def without_look_arounds(pattern: str) -> str:
    """A pattern that matches all that this one does, and some more."""
    kept = []
    depth = 0  # of the groups within a look-around
    for piece in _PIECE.finditer(pattern):
        if piece["look_around"] or (depth and piece["open"]):
            depth += 1
        elif depth and piece["close"]:
            depth -= 1
        elif not depth and not piece["boundary"]:
            kept.append(piece[0])
    return "".join(kept)


def unanchored(pattern: str) -> str:
    """A pattern for the whole of any text in which this one is found."""
    branches: list[list[re.Match[str]]] = [[]]
    depth = 0
    for piece in _PIECE.finditer(pattern):
        depth += bool(piece["open"] or piece["look_around"]) - bool(piece["close"])
        if piece["bar"] and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return "|".join(
        ("" if branch and branch[0]["start"] else _ANY_TEXT)
        + "".join(piece[0] for piece in branch)
        + ("" if branch and branch[-1]["end"] else _ANY_TEXT)
        for branch in branches
    )


def escaped_terminal(pattern: str, flags: str, quoting: Quoting) -> str:
    """The right side of a Lark terminal, for the pattern's texts as they stand inside a string."""
    return _assemble([(_alternatives(atom, quoting) if atom else "", after) for atom, after in _parts(pattern, flags)])


def escaped_rule(pattern: str, flags: str, quoting: Quoting) -> str:
    """The same for a rule, in which each escape is a lexeme of its own.

    The lexer never steps back. Had it taken a backslash as more of `.*`, it could not read `\\n` as what follows that.
    """
    parts = []
    for atom, after in _parts(pattern, flags):
        if atom and after in ("*", "+"):  # words are read in one piece, since a lexeme for each letter is slow
            run = f"{_within(atom, _WORDS, '+')} | {_alternatives(atom, quoting, f'[{quoting.unescaped}--{_WORDS}]')}"
            parts.append((run, after))
        else:
            parts.append((_alternatives(atom, quoting) if atom else "", after))
    return _assemble(parts)


def may_hold(pattern: str, flags: str, characters: list[str]) -> bool:
    """Whether a text that matches may have one of these characters, which are ASCII."""
    return any(not _ascii_in(atom).isdisjoint(characters) for atom, _ in _parts(pattern, flags) if atom)


def _assemble(parts: list[tuple[str, str]]) -> str:
    # The empty text stands in each branch, since Lark has no empty one.
    return '("" ' + " ".join(f"({choice}){after}" if choice else after for choice, after in parts) + ")"


def _parts(pattern: str, flags: str) -> list[tuple[str, str]]:
    """Each set of characters, under its flags, with its repetition. Between them an empty one, with Lark's syntax."""
    parts: list[tuple[str, str]] = []
    scopes = [flags]
    group_starts = []
    pieces = list(_PIECE.finditer(pattern))
    for piece, following in zip(pieces, [*pieces[1:], None], strict=False):
        repeat = (following["repeat"] or "") if following else ""
        if piece["look_around"] or piece["boundary"] or "x" in scopes[-1] or (piece["close"] and len(scopes) == 1):
            raise GrammarError(f"the pattern {pattern:.100} cannot be enforced")
        if piece["flags"]:
            scopes[-1] = _switched(scopes[-1], piece["flags"])
        elif piece["open"]:
            scopes.append(_switched(scopes[-1], piece["group_flags"] or ""))
            group_starts.append(len(parts))
            parts.append(("", '(""'))
        elif piece["close"]:
            scopes.pop()
            start = group_starts.pop()
            parts.append(("", f"){repeat}"))
            if _NEVER.fullmatch(repeat):
                del parts[start:]
        elif piece["bar"]:
            parts.append(("", '| ""'))
        elif piece["atom"] and not _NEVER.fullmatch(repeat):
            parts.append((_character_set(piece["atom"], scopes[-1]), repeat))
    return parts


def _switched(flags: str, change: str) -> str:
    on, _, off = change.partition("-")
    return "".join(sorted(set(flags + on) - set(off)))


def _character_set(atom: str, flags: str) -> str:
    from llguidance import regex_to_lark

    if atom == ".":
        atom = _ANY_CHARACTER if "s" in flags else r"[^\n]"
    elif len(atom) == 1:
        atom = rf"\x{{{ord(atom):x}}}"
    return f"{'(?i)' if 'i' in flags else ''}[{regex_to_lark(atom, 'dw')}]"


def _within(characters: str, allowed: str, repeat: str = "") -> str:
    return f"/{characters[:-1]}&&{allowed}]{repeat}/"


def _alternatives(characters: str, quoting: Quoting, unescaped: str = "") -> str:
    escapes = [escaped_literal(each, quoting) for each in quoting.escaped if each in _ascii_in(characters)]
    return " | ".join([_within(characters, unescaped or quoting.unescaped), *escapes])


@functools.lru_cache(1024)
def _ascii_in(characters: str) -> frozenset[str]:
    """Those of a set's characters that are ASCII. llguidance is asked, so that a class means what it does there."""
    mask = byte_token_table().compile(f'start: /{characters}/ "a"').matcher.compute_bitmask()
    return frozenset(chr(code) for code in range(128) if mask[code // 8] >> (code % 8) & 1)
