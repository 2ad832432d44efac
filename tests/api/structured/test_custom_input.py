"""A custom tool's grammar holds for the decoded value of its `input`."""

import json
import random
import re

import pytest
from grammar_walks import accepts, matcher_of, walk

from heddle.api.engine.types import Shape, Tool
from heddle.api.structured.json_schema import arguments_rule

# Like a patch's grammar, it has lines that run up to a newline, which in JSON begins as a tab or a quote does.
EDITS = """
start: "== Edits" LF edit+ "== Done" LF?  // a comment
edit: removal
    | "== In " path LF line*
removal: "== Remove " path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF -> change

%import common.LF
"""
LISTS = r"""
?start: item
item: "[" [item ("," item)*] "]" | NUMBER | TEXT | "nil"i | note
note: /#[^\n]*/ "\n"
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> TEXT
%ignore WS
"""


def matcher_for(kind, value):
    return matcher_of(arguments_rule(Tool.custom("f", "", Shape(kind, value))))


def call(text):
    return json.dumps({"input": text}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("kind", "value", "pattern", "example"),
    [
        (
            "grammar",
            EDITS,
            r"== Edits\n(== Remove .+\n|== In .+\n([+-].*\n)*)+== Done\n?",
            '== Edits\n== In é.py\n+\tprint("\\n\x1b")\n-\n== Remove a\n== Done',
        ),
        ("grammar", 'start: A ~ 2..3 "\\x09"\nA.1: "a".."c" | "\\""\n%ignore " "', r'( *[a-c"]){2,3} *\t *', 'a " \t'),
        ("regex", r'^(?:"[^"\d]*?"|\\\w{2,3}|)\s/$', None, '"a\\\n"\t/'),
        ("regex", r"(?i)a\n(?s:.).[\x00-\x09]", None, "A\n\nb\x01"),
    ],
)
def test_the_input_matches_its_shape(kind, value, pattern, example):
    matcher = matcher_for(kind, value)
    assert accepts(matcher, call(example))
    assert not accepts(matcher, call(f"?{example}"))
    chance = random.Random(0)
    inputs = [json.loads(text)["input"] for _ in range(8) if (text := walk(matcher, chance))]
    assert inputs
    for text in inputs:
        assert re.fullmatch((pattern or value).replace(r"\d", "0-9"), text)


def test_a_recursive_grammar_holds_too():
    matcher = matcher_for("grammar", LISTS)
    assert accepts(matcher, call('[1.5,\n\t"a\\"b" , [[], NIL], # c\t"d"\n] '))
    for wrong in "[[1]", '["a]', "[# c]", "[1 2]":
        assert not accepts(matcher, call(wrong))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", "(?=a)b"),
        ("regex", "a)"),
        ("grammar", "start: absent"),
        ("grammar", "start: %json {}"),
        ("grammar", ""),
    ],
)
def test_a_shape_that_cannot_be_carried_over_leaves_any_text(kind, value):
    matcher = matcher_for(kind, value)
    assert accepts(matcher, call("any text"))
    assert not accepts(matcher, '{"input": 1}')
