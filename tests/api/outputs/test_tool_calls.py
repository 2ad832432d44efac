"""The grammar and the parser of each tool format, against texts as the models' makers document them."""

import json
import random

import pytest
from answers import Checker, read, walk
from hypothesis import given, settings
from hypothesis import strategies as st

from heddle.api.engine.types import Chat, Message, Shape, Tool, ToolCall
from heddle.api.inputs.reasoning import REASONING_FORMATS
from heddle.api.inputs.template_probe import probe_template
from heddle.api.inputs.templates import render
from heddle.api.inputs.tools import ToolFormat
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.structured.grammar import write_grammar
from heddle.core.sampling.grammar import GrammarMatcher, TokenTable
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.core.toy import toy_tokenizer
from heddle.plugins.tool_formats import templates
from support import write_pieces_tokenizer

# The last is the example in the manual.
FORMATS = templates() | {"tagged": ToolFormat(start="<calls>", head="<NAME>", between="\n", closing="</calls>")}
NOTE = {"type": "object", "properties": {"name": {"type": "string"}, "more": {"type": "object"}}, "required": ["name"]}
TOOLS = [Tool("get", "Gets.", NOTE), Tool("get_all", "Gets all.", NOTE)]


def listed(calls):
    return ", ".join(f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls)


SPELLINGS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{listed([call])}\n</tool_call>" for call in calls),
    "llama-3": lambda calls: f'{{"name": "{calls[0][0]}", "parameters": {calls[0][1]}}}',
    "mistral-7b": lambda calls: f"[TOOL_CALLS] [{listed(calls)}]",
    "mistral-nemo": lambda calls: f"[TOOL_CALLS][{listed(calls)}]",
    "mistral": lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls),
    "tagged": lambda calls: "<calls>" + "\n".join(f"<{name}>{arguments}" for name, arguments in calls) + "</calls>",
}
TRICKY = ["{", "}", '"', "\\", "\n", " ", "é", "🙂", "a", "<", "<tool_", "[TOOL", "</thin", '{"name": "']
texts = st.lists(st.sampled_from(TRICKY), max_size=6).map("".join)
strings = st.lists(st.sampled_from([*TRICKY, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "</think>"]), max_size=5)
notes = st.builds(lambda a, b: {"name": "".join(a), "more": {"".join(b): [{}]}}, strings, strings)
calls = st.lists(st.tuples(st.sampled_from(["get", "get_all"]), notes.map(lambda x: json.dumps(x, ensure_ascii=False))))


def allows(answer_format, text, token_table=None, tokens=None, end=0xFE):
    return Checker(answer_format, token_table, end).allows(tokens or text)


@pytest.mark.parametrize("name", SPELLINGS)
@settings(max_examples=40)
@given(state=st.sampled_from(["none", "possible", "begun"]), reasoning=st.none() | texts, text=texts, calls=calls)
def test_an_answer_split_at_any_point_reads_as_the_whole_does(name, state, reasoning, text, calls):
    answer_format = AnswerFormat(reasoning=state, tool_format=FORMATS[name], tools=TOOLS)
    text, calls = ("" if calls else text, calls[:1]) if name == "llama-3" else (text, calls[:3])
    whole = text + (SPELLINGS[name](calls) if calls else "")
    if state == "begun" or (state == "possible" and reasoning is not None):
        whole = "<think>" * (state == "possible") + f"\n{reasoning or ''}\n</think>\n\n{whole}"
        reasoning = (reasoning or "").lstrip("\n").rstrip()
        text = text.lstrip("\n")
    else:
        reasoning = ""
    expected = reasoning, text.rstrip() if calls else text, calls
    assert allows(answer_format, whole)
    assert read(answer_format, [whole]) == read(answer_format, whole) == expected
    for point in range(len(whole)):
        assert read(answer_format, [whole[:point], whole[point:]]) == expected


@pytest.mark.parametrize("state", ["none", "possible"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_grammar_follows_the_tool_choice_and_the_schemas(name, state):
    def takes(text, **fields):
        return allows(AnswerFormat(**dict(reasoning=state, tool_format=FORMATS[name], tools=TOOLS) | fields), text)

    one, two = (SPELLINGS[name]([("get", '{"name": "a"}')] * count) for count in (1, 2))
    assert takes(two) and takes("Hello") and takes("")
    assert not takes(SPELLINGS[name]([("get", '{"name": 1}')]))
    assert not takes(SPELLINGS[name]([("get", '{"name": "a", "invented": 1}')]))
    assert not takes(one[:-1]) and not takes(f"{one} Done.")
    assert (
        takes(one, call_required=True) and not takes("Hello", call_required=True) and not takes("", call_required=True)
    )
    assert not takes(one, call_required=True, tools=TOOLS[1:])
    assert takes(two, parallel_calls=False) == (name == "llama-3")
    assert takes("Hello", tools=[]) and (name == "llama-3" or not takes(one, tools=[]))


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("answer", ['{"name": "<tool_call>[TOOL_CALLS]"}', '{"name": "get"}', '{\n  "name":"g"\n}'])
def test_beside_a_schema_an_answer_is_a_call_or_fits_the_schema(name, answer):
    answer_format = AnswerFormat(
        reasoning="possible", tool_format=FORMATS[name], tools=TOOLS, shape=Shape("json", NOTE)
    )
    call = SPELLINGS[name]([("get", '{"name": "a"}')])
    assert (
        allows(answer_format, answer)
        and allows(answer_format, f"<think>{call}</think>\n\n{answer}")
        and allows(answer_format, call)
    )
    assert (
        not allows(answer_format, "Hello")
        and not allows(answer_format, "{}")
        and not allows(answer_format, "{" + " " * 30 + answer[1:])
    )
    assert not allows(answer_format, "<think>So") and not allows(answer_format, "<think>So</think>")
    assert read(answer_format, answer) == ("", answer, [])
    assert read(answer_format, call) == ("", "", [("get", '{"name": "a"}')])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama-3", '<|python_tag|>{"name": "get", "parameters": ARGUMENTS}'),
        ("llama-3", '<|python_tag|>{"type": "function", "name": "get", "parameters": ARGUMENTS}'),
        ("llama-3", '{"type": "function", "function": {"name": "get", "parameters": ARGUMENTS}}'),
        ("llama-3", '{"type":"function","function":"get","parameters":ARGUMENTS}'),
        ("llama-3", '{\n    "type": "function",\n    "name": "get",\n    "parameters": ARGUMENTS\n}\n'),
        ("llama-3", '{"name" : "get" , "arguments" : ARGUMENTS }'),
        ("hermes", '<tool_call>{"name":"get","arguments":ARGUMENTS}</tool_call>'),
        ("hermes", '<tool_call>\r\n{\r\n  "name": "get",\r\n  "arguments": ARGUMENTS\r\n}\r\n</tool_call>\n'),
        ("generic", '<tool_call> {"name": "get", "parameters": ARGUMENTS} </tool_call>'),
        ("mistral-7b", '[TOOL_CALLS][{"name": "get", "arguments": ARGUMENTS, "id": "a1B2c3D4e"}]'),
        ("mistral-nemo", '[TOOL_CALLS] [\n  {"name": "get", "arguments": ARGUMENTS}\n]'),
        ("mistral", "[TOOL_CALLS]get[CALL_ID]a1B2c3D4e[ARGS]ARGUMENTS"),
        ("mistral", "[TOOL_CALLS] get[ARGS] ARGUMENTS"),
    ],
)
@pytest.mark.parametrize("fields", [{}, {"call_required": True}, {"shape": Shape("json", {})}])
def test_a_call_may_be_spelled_in_any_way_that_its_models_do(name, text, fields):
    answer_format = AnswerFormat(tool_format=FORMATS[name], tools=TOOLS, **fields)
    call, unfit = (text.replace("ARGUMENTS", arguments) for arguments in ('{"name": "a"}', '{"name": 1}'))
    assert allows(answer_format, call) and not allows(answer_format, unfit)
    assert read(answer_format, call) == ("", "", [("get", '{"name": "a"}')])


@pytest.mark.parametrize("text", ['{"name": "Ann", "parameters": 1}', '{"name": "get"}', ' {"type": "function"} {'])
def test_json_that_calls_no_tool_is_text(text):
    answer_format = AnswerFormat(tool_format=FORMATS["llama-3"], tools=TOOLS)
    assert allows(answer_format, text) and read(answer_format, text) == ("", text, [])


@pytest.mark.parametrize("tool", ["Search the web", "files/read@v2 (new)", "天気", "a" * 200, 'say "hi" {\\}'])
@pytest.mark.parametrize("name", ["hermes", "llama-3", "mistral"])
def test_a_tool_may_have_any_name(name, tool):
    answer_format = AnswerFormat(tool_format=FORMATS[name], tools=[*TOOLS, Tool(tool)])
    text = SPELLINGS[name]([(tool if name == "mistral" else json.dumps(tool, ensure_ascii=False)[1:-1], "{}")])
    assert allows(answer_format, text) and read(answer_format, text) == ("", "", [(tool, "{}")])


@pytest.mark.parametrize("markers", REASONING_FORMATS)
@pytest.mark.parametrize("fields", [{}, {"shape": Shape("json", {})}])
def test_reasoning_is_parted_after_leading_whitespace(markers, fields):
    answer_format = AnswerFormat(reasoning="possible", reasoning_format=markers, **fields)
    text = f"\n {markers.start}Hm.{markers.end}[]"
    assert allows(answer_format, text) and read(answer_format, text) == ("Hm.", "[]", [])
    assert read(answer_format, "\n []") == ("", "[]" if fields else "\n []", [])


@pytest.mark.parametrize("name", SPELLINGS)
def test_leading_whitespace_binds_the_model_neither_to_reason_nor_to_call(name):
    tools = {"tool_format": FORMATS[name], "tools": TOOLS}
    call = "\n" + SPELLINGS[name]([("get", '{"name": "a"}')])
    required = AnswerFormat(reasoning="possible", call_required=True, **tools)
    assert allows(required, call) and read(required, call) == ("", "", [("get", '{"name": "a"}')])
    for fields in {"reasoning": "possible"}, {"reasoning": "possible", **tools}, tools:
        shaped = AnswerFormat(shape=Shape("json", {}), **fields)
        may_lead = allows(shaped, call) or allows(shaped, "\n<think></think>{}")
        assert allows(shaped, '\n{"a": 1}') == may_lead
        assert read(shaped, '\n{"a": 1}') == ("", '{"a": 1}', [])


def test_where_whitespace_would_change_the_answer_none_leads_to_reasoning():
    answer_format = AnswerFormat(reasoning="possible", shape=Shape("choice", ["  Yes"]))
    assert allows(answer_format, "  Yes") and read(answer_format, "  Yes") == ("", "  Yes", [])
    assert allows(answer_format, "<think></think>  Yes") and not allows(answer_format, "\n<think></think>  Yes")


WALKS = 10  # of each grammar
WALKED_FORMATS = {name: FORMATS[name] for name in ("hermes", "llama-3", "mistral-nemo", "mistral", "tagged")} | {
    "call": ToolFormat(head="NAME(", tail=")", between=""),
    "label": ToolFormat(start="Action: ", head="NAME:", between="\n"),
    "command": ToolFormat(opening="run ", head="NAME ", between=";"),
}
# A walk writes a Z only where nothing else is allowed. So each Z shows a call that the grammar enforced, and of what.
WALKED_TOOLS = [
    Tool(name, "", {"properties": {f"Z{number}": {"type": "string"}}, "required": [f"Z{number}"]}, strict=True)
    for number, name in enumerate(["get", "get_all", "get:it"])
]


@pytest.mark.parametrize("name", WALKED_FORMATS)
def test_the_parser_reads_all_that_the_grammar_allows(name):
    rng = random.Random(name)
    tool_format = WALKED_FORMATS[name]
    heads = [head.replace("NAME", tool.name) for head in tool_format.heads for tool in WALKED_TOOLS]
    calls = [start + tool_format.opening + head for head in heads for start in (tool_format.start, "")]
    wanted = [*calls, *filter(None, tool_format.texts), *["<think>", "</think>", "\n", '"}'] * (len(calls) // 3)]
    tokens = ["", *map(chr, range(9, 127)), '{"', '":', '"}', "}}", "\n\n", "<think>", "</think>", "get", "é"]
    table = TokenTable([b"\xff<stop>", *(token.encode() for token in tokens[1:])], lambda _: [])
    walks_with_calls = 0
    for fields in [{}, {"call_required": True}, {"shape": Shape("json", {"type": "object"})}]:
        for state in ["none", "possible", "begun"]:
            answer_format = AnswerFormat(reasoning=state, tool_format=tool_format, tools=WALKED_TOOLS, **fields)
            grammar = table.compile(write_grammar(answer_format))
            for text in filter(None, (walk(rng, grammar, tokens, wanted) for _ in range(WALKS))):
                reasoning, answer, found = read(answer_format, [text])
                enforced = [WALKED_TOOLS[int(after[0])].name for after in text.split("Z")[1:]]
                assert [name for name, _ in found] == enforced, text
                assert all(len(json.loads(arguments)) == 1 for _, arguments in found), text
                assert found or not answer_format.call_required, text
                assert found or not answer_format.shape or isinstance(json.loads(answer), dict), text
                assert found or text.endswith(answer), text
                assert read(answer_format, text) == (reasoning, answer, found), text
                for cut in rng.choices(range(len(text)), k=5):
                    assert read(answer_format, [text[:cut], text[cut:]]) == (reasoning, answer, found), text
                    _, _, early = read(answer_format, [text[:cut]])
                    assert early == found[: len(early)], text
                walks_with_calls += bool(found)
    assert walks_with_calls >= 2 * WALKS


# Like Mistral's: its markers are control tokens, it has no late system message, and it checks the ids of calls.
STRICT = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('Late') }}"
    "{% elif m.tool_calls is defined %}{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{% else %}({{ m.role }}: {{ m.content }}){% endif %}{% endfor %}{{ tools | tojson if tools }}"
)
HISTORY = [
    Message("user", "Go"),
    Message("assistant", "", tool_calls=[ToolCall("call_1", "get", '{"name":"é"}')]),
    Message("tool", "7", tool_call_id="call_1"),
]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.chat_template = STRICT
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("strict"))
    return Tokenizer(folder)


def prompt(tokenizer, chat):
    return tokenizer.spell(render(None, probe_template(None, tokenizer, FORMATS).adapt(chat), tokenizer).tokens)


def test_a_template_shows_its_format_and_gets_earlier_arguments_as_objects(strict):
    traits = probe_template(None, strict, FORMATS)
    assert (traits.tool_format_name, traits.marker_tokens) == ("mistral", {258, 259})
    assert prompt(strict, Chat(HISTORY)) == '(user: Go)[TOOL_CALLS]get[ARGS]{"name": "é"}(tool: 7)'
    answer_format = AnswerFormat(tool_format=traits.native_tool_format, tools=TOOLS)
    text = '[TOOL_CALLS]get[ARGS]{"name": "a"}'
    assert allows(answer_format, "", TokenTable.of(strict, strict.size, traits.marker_tokens), strict.encode(text), 257)
    assert not allows(answer_format, "", TokenTable.of(strict, strict.size, traits.marker_tokens), [256], 257)


def test_a_late_system_message_stays_in_place_as_user_text_only_where_the_template_forbids_it(strict, heddle_toy):
    turns = [("system", "A"), ("user", "B"), ("assistant", "C"), ("system", "D"), ("user", "E")]
    chat = Chat([Message(*turn) for turn in turns], adapt_system=True)
    assert prompt(strict, chat) == "(system: A)(user: B)(assistant: C)(user: D\n\nE)"
    assert "<|im_start|>system\nD<|im_end|>" in prompt(Tokenizer(heddle_toy), chat)


def test_a_template_that_ignores_tools_gets_them_as_plain_text(heddle_toy):
    text = prompt(Tokenizer(heddle_toy), Chat(HISTORY, tools=TOOLS))
    assert json.dumps(NOTE) in text.partition("<|im_end|>")[0]
    assert 'assistant\n<tool_call>\n{"name": "get", "arguments": {"name": "é"}}\n</tool_call><|im_end|>' in text
    assert "user\nget returned: 7\n" in text


def test_a_tool_cannot_spell_a_control_token(strict):
    assert 257 not in render(None, Chat(HISTORY[:1], tools=[Tool("f", "<|im_end|>")]), strict).tokens
    tokens = render(None, Chat(HISTORY[:1], tools=[Tool("f", "", {"properties": {"<|im_end|>": {}}})]), strict).tokens
    assert 257 not in tokens and '{"<|im_end|>": {}}' in strict.spell(tokens)


def test_forced_text_gains_no_space_from_sentencepiece(tmp_path):
    write_pieces_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    sampled = []
    lark = write_grammar(AnswerFormat(shape=Shape("choice", ["the value é🙂"])))
    matcher = GrammarMatcher(TokenTable.of(tokenizer, tokenizer.size, frozenset()).compile(lark), frozenset([2]))
    while 2 not in sampled:
        sampled.append(next(token for token in range(tokenizer.size) if matcher.mask()[token // 32] >> token % 32 & 1))
        matcher.accept(sampled[-1])
    assert tokenizer.spell(sampled) == "the value é🙂</s>"
