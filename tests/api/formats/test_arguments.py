"""Arguments that are not JSON: the grammar and the parser of each way, against texts as the templates write them."""

import itertools
import json
import random
from ast import literal_eval

import jsonschema
import msgspec
import pytest
from answers import Checker, walk
from hypothesis import given, settings
from hypothesis import strategies as st

from heddle.api.engine.types import Shape, Tool, ToolCall
from heddle.api.errors import ApiError
from heddle.api.formats.arguments import ArgumentTypes
from heddle.api.formats.literal_reader import LiteralReader
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.outputs.parser import AnswerParser
from heddle.api.plugin import GemmaArguments, PythonArguments, TaggedArguments, ToolFormat
from heddle.core.sampling.grammar import TokenTable
from heddle.plugins.tool_formats import templates

FORMATS = templates()
QUOTE = '<|"|>'
DSML = "\uff5cDSML\uff5c"


def raw(value, dump=json.dumps):
    return value if isinstance(value, str) else dump(value)


def qwen(arguments, dump=json.dumps):
    within = "".join(f"<parameter={key}>\n{raw(value, dump)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{within}</function>\n</tool_call>"


def glm(arguments, gap=""):
    members = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{raw(value)}</arg_value>" for key, value in arguments.items())
    return gap.join(["<tool_call>f", *members, "</tool_call>"])


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


def python(arguments, dump=repr):
    within = ", ".join(f"{key}={dump(value)}" for key, value in arguments.items())
    return f"<|tool_call_start|>[f({within})]<|tool_call_end|>"


def dsml(arguments):
    within = "".join(
        f'<{DSML}parameter name="{key}" string="{json.dumps(isinstance(value, str))}">{raw(value)}</{DSML}parameter>\n'
        for key, value in arguments.items()
    )
    return f'<{DSML}tool_calls>\n<{DSML}invoke name="f">\n{within}</{DSML}invoke>\n</{DSML}tool_calls>'


WAYS = {
    "qwen": ("qwen-xml", qwen),
    "qwen with Python's values": ("qwen-xml", lambda arguments: qwen(arguments, repr)),
    "glm-4.5": ("glm", lambda arguments: glm(arguments, "\n")),
    "glm-4.7": ("glm", glm),
    "gemma": ("gemma-4", lambda arguments: f"<|tool_call>call:f{gemma_value(arguments)}<tool_call|>"),
    "python": ("lfm2", python),
    "python with JSON's values": ("lfm2", lambda arguments: python(arguments, json.dumps)),
    "dsml": ("deepseek-v4", dsml),
}
each_way = pytest.mark.parametrize("way", WAYS)
each_notation = pytest.mark.parametrize("way", ["qwen", "glm-4.7", "gemma", "python", "dsml"])
each_tagged = pytest.mark.parametrize("way", ["qwen", "glm-4.7"])
STRING = {"type": "string"}


def checker(way, properties, required=(), strict=False, **keywords):
    schema = {"type": "object", "properties": properties, "required": list(required), **keywords}
    return Checker(AnswerFormat(tool_format=FORMATS[WAYS[way][0]], tools=[Tool("f", "", schema, strict)]))


def comes_back(way, check, arguments):
    """Compared as JSON, in which 1 is not true."""
    text = WAYS[way][1](arguments)
    return check.allows(text) and json.dumps(check.turn(text)) == json.dumps(("", "", [("f", arguments)]))


MARKUP = ["</parameter>", "<parameter=b>", "</function>", "</arg_value>", "<tool_call>", "</tool_call>", "<tool_call|>"]
LETTERS = [*"\"'\\\n {}[](),:=<é🙂1\x01\x7f", "null", "</think>"]
# Other text stands between the tags, since a closing tag and then the next one is the value's end.
texts = st.lists(st.sampled_from([*LETTERS, *(f"{tag}." for tag in MARKUP)]), max_size=6).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, -1e-07]) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", "a b", "é"]), inner, max_size=2),
    max_leaves=4,
)
TYPED = {"a": STRING, "b": STRING, "n": {"type": ["number", "null"]}, "on": {"type": "boolean"}, "l": {"type": "array"}}
typed_arguments = st.fixed_dictionaries(
    {}, optional={"b": texts, "n": st.none() | st.integers(), "a": texts, "on": st.booleans(), "l": st.lists(values)}
)


@each_way
def test_any_arguments_come_back_whole_and_streamed(way):
    check = checker(way, TYPED)

    @settings(max_examples=25)
    @given(typed_arguments)
    def run(arguments):
        assert comes_back(way, check, arguments)

    run()


@each_way
def test_a_text_may_hold_any_markup(way):
    check = checker(way, TYPED, required=["a"])
    for text in [" ".join(MARKUP), "\n</parameter>\nmore\n", "<a>\n</parameter>\n  <parameter=b>", "\n", "", " 1 "]:
        assert comes_back(way, check, {"a": text, "b": text}), text
    assert comes_back(way, check, {"a": "", "l": ["</parameter>\n</function>", "</arg_value></tool_call>"]})


@each_tagged
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, '{"a": null}', '{"a": null}'),
        ({"type": "integer"}, "12", 12),
        ({"type": "int"}, "12", 12),
        ({"$ref": "#/$defs/flag"}, "True", True),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nulls", "nulls"),
        ({"type": "string", "nullable": True}, "12", "12"),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}, "5", 5),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}, "4", "4"),
        ({"anyOf": [STRING, {"type": "array"}]}, "[1, 'a']", [1, "a"]),
        ({"anyOf": [STRING, {"type": "array"}]}, "[1] and [2]", "[1] and [2]"),
        ({"anyOf": [{"const": "all"}, {"type": "array"}]}, "[1]", [1]),
        ({}, '{"a": true}', {"a": True}),
        ({}, "007", "007"),
        ({}, "[1 2]", "[1 2]"),
        ({}, '"quoted"', '"quoted"'),
        ({}, "", ""),
    ],
)
def test_between_tags_the_schema_tells_the_type(way, schema, text, value):
    check = checker(way, {"a": schema}, **{"$defs": {"flag": {"type": "boolean"}}})
    call = WAYS[way][1]({"a": text})
    assert check.allows(call) and json.dumps(check.turn(call)[2]) == json.dumps([("f", {"a": value})])


@each_notation
@pytest.mark.parametrize("strict", [False, True])
def test_the_schema_is_enforced_and_properties_come_in_any_order(way, strict):
    cases = [
        ({"type": "integer", "maximum": 5}, 5, 6),
        ({"type": "boolean"}, False, 0),
        ({"enum": ["it's", 'a"b']}, "it's", "its"),
        ({"const": {"k": [1, None]}}, {"k": [1, None]}, {"k": [1]}),
        ({"type": "string", "pattern": "^a\\s['\"]+$"}, "a\n'\"", "a'"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "é\n\n", "é\n\n\n"),
        ({"type": "string", "pattern": "^a(b|c){0}d{0,0}$"}, "a", "ab"),
        ({"type": "string", "maxLength": 0}, "", "a"),
        ({"type": "array", "items": STRING, "maxItems": 1}, ["a"], ["a", "b"]),
        ({"type": "object", "properties": {"k": STRING}, "required": ["k"]}, {"k": "a", "more": 1}, {"more": 1}),
        ({"type": "object", "patternProperties": {"^x": STRING}, "additionalProperties": False}, {"x1": ""}, {"y": ""}),
    ]
    check = checker(way, {f"p{n}": case[0] for n, case in enumerate(cases)} | {"last": STRING}, ["last"], strict)
    write = WAYS[way][1]
    for number, (_, fit, unfit) in enumerate(cases):
        assert comes_back(way, check, {"last": "", f"p{number}": fit}), fit
        assert not check.allows(write({f"p{number}": unfit, "last": ""})), unfit
    assert not check.allows(write({"p0": 1})) and not check.allows(write({"last": "", "invented": ""}))


@pytest.mark.parametrize(
    ("name", "fit", "unfit"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:01.5+01:00", "24:00:00Z"),
        ("date-time", "2027-12-31T00:00:00Z", "2027-11-31T00:00:00Z"),
        ("duration", "P1Y2MT3H", "P1H"),
        ("email", "ann.o'k+x@a-b.example", "ann@"),
        ("hostname", "a-1.example", "-a.example"),
        ("ipv4", "10.0.255.1", "10.0.256.1"),
        ("ipv6", "fe80::1:a", "fe80::1::a"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://a.example:8/b%20c?d=e#f", "a b"),
    ],
)
def test_a_strings_format_holds_without_quotes_too(name, fit, unfit):
    check = checker("qwen", {"a": {"type": "string", "format": name}}, strict=True)
    assert comes_back("qwen", check, {"a": fit}) and not check.allows(qwen({"a": unfit}))


@each_notation
def test_a_tool_may_take_any_keys_or_none(way):
    assert comes_back(way, checker(way, {}), {})
    assert comes_back(way, checker(way, {}, additionalProperties={"type": "integer"}), {"x-y": 1, "z z": 2})
    assert comes_back(way, checker(way, {"filter[name]": STRING, "-A": STRING}), {"-A": "1", "filter[name]": "2"})


@each_notation
@pytest.mark.parametrize(
    "schema", [{"type": "array", "uniqueItems": True}, {"type": "object", "required": ["k"], "minProperties": 2}]
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(way, schema):
    assert comes_back(way, checker(way, {"a": schema}), {})
    with pytest.raises(ApiError, match=r"Invalid tools \(f\): .*`(uniqueItems|minProperties)`.* cannot be enforced"):
        checker(way, {"a": schema}, strict=True)


@each_tagged
def test_a_model_that_leaves_out_an_argument_cannot_run_on_in_its_text(way):
    check = checker(way, {"a": STRING, "b": STRING}, required=["a", "b"])
    early = WAYS[way][1]({"a": "x"})
    turn = early.index("</function>" if way == "qwen" else "</tool_call>")
    assert check.allows(early[: turn + 1], whole=False) and not check.allows(early[: turn + 2], whole=False)


PATCH = 'start: "*** Begin\\n" line+ "*** End\\n"\nline: "+" /.*/ "\\n"'
SUM = 'start: term ("+" term)*\nterm: INT | "(" start ")"\n%import common.INT\n%import common.WS\n%ignore WS'


@each_notation
@pytest.mark.parametrize(
    ("shape", "fit", "unfit"),
    [
        (Shape("regex", r"\d+"), "12", "1a"),
        (Shape("grammar", PATCH), '*** Begin\n+it\'s "<b>"\n*** End\n', "*** Begin\n-a\n*** End\n"),
        (Shape("grammar", SUM), "(1 + (2))", "(1 + 2"),
    ],
)
def test_a_custom_tools_input_keeps_its_grammar(way, shape, fit, unfit):
    check = Checker(AnswerFormat(tool_format=FORMATS[WAYS[way][0]], tools=[Tool.custom("f", "", shape)]))
    assert comes_back(way, check, {"input": fit}) and not check.allows(WAYS[way][1]({"input": unfit}))


@pytest.mark.parametrize("source", [r"'\x41\u00e9\U0001f642\t'", r'"a\'b\"c"', r"'\\n'", "[None, {'k': True}]"])
def test_pythons_literals_mean_what_they_do_in_python(source):
    check = checker("python", {"a": {}})
    call = python({"a": source}, str)
    assert check.allows(call) and check.turn(call)[2] == [("f", {"a": literal_eval(source)})]


@pytest.mark.parametrize("text", ["it's", "say 'hi'", "two\nlines", r"\d+"])
def test_a_pythonic_string_that_was_not_escaped_is_read_as_it_stands(text):
    check = checker("python", TYPED)
    call = python({"a": text, "b": ""}, "'{}'".format)
    assert check.allows(call) and check.turn(call)[2] == [("f", {"a": text, "b": ""})]


@each_notation
@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}, {}])
def test_a_long_text_is_streamed_and_a_call_that_is_cut_off_stays_open(way, schema):
    call = WAYS[way][1]({"a": "The end"})
    parser = AnswerParser(checker(way, {"a": schema}).format)
    pieces = [piece for letter in call[: call.index(" end")] for piece in parser.add(letter).calls]
    assert json.loads("".join(piece.arguments for piece in pieces) + '"}') == {"a": "The"}
    assert not parser.add("", last=True).calls and parser.in_call and not any(piece.complete for piece in pieces)


@each_notation
def test_the_longer_of_two_names_is_called(way):
    tools = [Tool("f"), Tool("f (new)"), Tool("f_2")]
    check = Checker(AnswerFormat(tool_format=FORMATS[WAYS[way][0]], tools=tools))
    text = check.format.tool_format.write([ToolCall("", tool.name, "{}") for tool in tools]).text
    assert check.allows(text) and check.turn(text)[2] == [(tool.name, {}) for tool in tools]


@each_notation
@pytest.mark.parametrize(
    ("schema", "value"), [({}, 10**4000), ({"type": "integer"}, 10**4000), ({}, " " * 4000)], ids=list("abc")
)
def test_a_long_run_is_not_read_again_with_each_piece(way, schema, value, monkeypatch):
    check = checker(way, {}, additionalProperties=schema)
    arguments = {"k" * 4000: value}
    text = " " * 4000 + WAYS[way][1](arguments)
    parser = AnswerParser(check.format)
    reader_type = type(check.format.tool_format.arguments.reader(ArgumentTypes()))
    read, lengths = reader_type.read, []
    monkeypatch.setattr(reader_type, "read", lambda self, text: lengths.append(len(text)) or read(self, text))
    parsed = [*map(parser.add, text), parser.add("", last=True)]
    assert json.loads("".join(piece.arguments for each in parsed for piece in each.calls)) == arguments
    assert sum(lengths) < 40 * len(text)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (PythonArguments(), '(city="Oslo", days=2)'),
        (GemmaArguments("~"), "{city:~Oslo~,days:2}"),
        (
            TaggedArguments(before_key="<k>", before_value=("<v>",), after_value=("</v>",), end="</call>"),
            "<k>city<v>Oslo</v><k>days<v>2</v></call>",
        ),
    ],
)
def test_a_plugins_format_may_have_any_of_the_manuals_arguments(arguments, text):
    tool_format = ToolFormat(start="<calls>", head="<NAME>", arguments=arguments, closing="</calls>")
    tool = Tool("f", "", {"properties": {"city": STRING, "days": {"type": "integer"}}})
    sent = msgspec.json.encode(AnswerFormat(tool_format=tool_format, tools=[tool]))  # as to the sandbox
    check = Checker(msgspec.json.decode(sent, type=AnswerFormat))
    call = f"<calls><f>{text}</calls>"
    assert check.allows(call) and check.turn(call)[2] == [("f", {"city": "Oslo", "days": 2})]


def test_a_long_value_of_unknown_type_is_translated_as_it_comes_and_not_in_one_step(monkeypatch):
    check = checker("qwen", {"a": {}})
    value = [{"id": number, "fine": True} for number in range(1000)]
    text = check.format.tool_format.write([ToolCall("", check.format.tools[0].name, json.dumps({"a": value}))]).text
    lengths = []
    read = LiteralReader.read
    monkeypatch.setattr(LiteralReader, "read", lambda self, text: lengths.append(len(text)) or read(self, text))
    [(_, arguments)] = check.read(text[place : place + 7] for place in range(0, len(text), 7))[2]
    assert json.loads(arguments) == {"a": value} and max(lengths) < len(text) // 8


def test_a_token_may_reach_from_open_reasoning_into_the_name_of_a_call():
    """As Qwen's `=get` does."""
    tokens = ["Go.", "<tool_call>", "\n", "<function", "=get", ">\n", "</function>", "\n</tool_call>"]
    table = TokenTable(
        [b"\xff<stop>", *(token.encode() for token in [*tokens, "=other", *"".join(tokens)])], lambda _: []
    )
    check = Checker(AnswerFormat(reasoning="begun", tool_format=FORMATS["qwen-xml"], tools=[Tool("get")]), table, end=0)
    assert check.allows(range(1, 9)) and not check.allows([1, 2, 3, 4, 9], whole=False)


def test_tags_that_could_not_be_read_are_refused():
    with pytest.raises(ValueError, match="tuples"):
        TaggedArguments(before_key="<k>", before_value="<v>", after_value=("</v>",), end="</call>")


WALKED = {
    "type": "object",
    "properties": {
        "a": STRING,
        "ab": {"anyOf": [STRING, {"type": "integer", "minimum": 5}, {"type": "array", "items": {"type": "null"}}]},
        "c": {"enum": ["1", "x", 12, True, [1]]},
        "d": {"type": "string", "minLength": 1, "maxLength": 3},
        "e": {"type": "object", "additionalProperties": {"type": ["string", "boolean"]}},
        "g": {},
    },
    "required": ["ab", "c"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "seed-oss", "deepseek-v4", "gemma-4", "lfm2", "olmo-3"])
def test_all_that_the_grammar_allows_reads_as_valid_arguments(name, walks=15):
    rng = random.Random(name)
    tool_format = FORMATS[name]
    samples = [{"ab": [None], "c": 12, "g": {"k": "a"}}, {"d": "\n", "c": "1", "ab": "5", "e": {"k": True}, "a": "'"}]
    written = [
        piece.text for each in samples for piece in tool_format.write([ToolCall("", "f", json.dumps(each))]).pieces
    ]
    call = tool_format.write([ToolCall("", "f", json.dumps(samples[1]))]).text
    ends = [call[place:] for place in range(len(call)) if call[place] in "<,"]
    wanted = [*filter(None, written), *tool_format.arguments.markers * 3, *"'\"}]),", "\\", "\\x", "None", "4"]
    wanted += ["".join(pair) for pair in itertools.pairwise(written)]  # a text ends only at two tags in a row
    letters = dict.fromkeys([*map(chr, range(9, 127)), *"".join(wanted), "é", *wanted])
    tokens = ["", *letters]
    table = TokenTable([b"\xff<stop>", *(token.encode() for token in tokens[1:])], lambda _: [])
    fields = {"tool_format": tool_format, "call_required": True, "parallel_calls": False}
    check = Checker(AnswerFormat(tools=[Tool("f", "", WALKED, strict=True)], **fields), table)
    texts = [text for _ in range(walks) if (text := walk(rng, check.grammar, tokens, wanted + ends, length=1000))]
    for text in texts:
        [(_, arguments)] = check.turn(text)[2]
        assert jsonschema.Draft202012Validator(WALKED).is_valid(arguments), text
    assert len(texts) >= walks // 3
