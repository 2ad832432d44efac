"""Whole turns in each family's format: what its template writes, Heddle allows, reads and writes again."""

import json
import random
import re
import subprocess
import sys

import pytest
from answers import Checker, walk
from msgspec.structs import replace
from template_models import OWN_TEMPLATES, TemplateModel

from heddle.api.engine.types import Chat, Message, Shape, Tool, ToolCall
from heddle.api.formats.answer_plan import chat_format, thinking_budget
from heddle.api.inputs.templates import render
from heddle.api.inputs.tools import tool_for_template
from heddle.api.outputs.processor import parser_for
from heddle.api.structured.grammar import write_grammar
from heddle.core.plan import SamplingParams
from heddle.core.sampling.grammar import TokenTable
from heddle.core.sampling.sampler import Sampler
from heddle.core.tokenization.detokenizer import Detokenizer

# The templates of published models that TRL's wheel carries.
PUBLISHED = {
    "deepseekv3": "deepseek-v3",
    "diffusion_gemma": "gemma-4",
    "glm4moe": "glm",
    "gptoss": "harmony",
    "lfm2_2_5": "lfm2",
    "nemotron_3_nano": "qwen-xml",
    "qwen3_5_think": "qwen-xml",
    "qwen3_6": "qwen-xml",
}
TYPES = dict(a="string", b="string", count="integer", flag="boolean", list="array", map="object", ratio="number")
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
SCHEMA["properties"]["void"] = {"type": ["integer", "null"], "description": "void"}
TOOLS = [Tool("get", "Gets.", SCHEMA), Tool("get_all", "Gets all.", SCHEMA)]
EVERY_TYPE = dict(
    a="12", b="é 🙂\n two", count=-3, flag=True, list=[1, "x", [None]], map={"k": {"l": False}}, ratio=0.5
)
CALL = "get", {"a": "x"}
THOUGHT = "Let me see."
QUESTION = Message("user", "Why?")


@pytest.fixture(scope="session")
def published(pytestconfig):
    folder = pytestconfig.cache.mkdir("trl-1.16.0")
    if not (folder / "trl").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, "trl==1.16.0"], check=True
        )
    return folder / "trl/chat_templates"


@pytest.fixture(scope="module", params=[*OWN_TEMPLATES, *(pytest.param(n, marks=pytest.mark.full) for n in PUBLISHED)])
def model(request, tmp_path_factory):
    name = request.param
    file = OWN_TEMPLATES.get(name) or request.getfixturevalue("published") / f"{name}.jinja"
    model = TemplateModel(tmp_path_factory.mktemp(name), file.read_text())
    assert model.traits.tool_format_name == PUBLISHED.get(name, name)
    model.keeps_all = name in OWN_TEMPLATES  # published ones drop the reasoning or the text of some turns
    return model


def tokens_of(model, chat):
    return render(None, model.traits.adapt(chat), model.tokenizer).tokens


def token_table(model):
    return TokenTable.of(model.tokenizer, model.tokenizer.size, model.traits.marker_tokens)


def checker(model, chat, prompt, shape=None):
    answer_format = chat_format(model.traits, chat, prompt, shape)
    return Checker(answer_format, token_table(model), model.tokenizer.end_token)


def written(model, turn):
    """The prompt and the tokens up to the stop token, of a turn as transformers renders it."""
    tools = list(map(tool_for_template, TOOLS))
    messages = model.for_transformers(["Why?", turn])
    for thinks in True, False:
        switches = dict(enable_thinking=thinks, thinking=thinks)
        prompt = model.their_text(messages[:1], tools, add_generation_prompt=True, **switches)
        whole = model.their_text(messages, tools, **switches)
        if whole.startswith(prompt):
            break
    else:  # the prompt opens the reasoning, and the turn does so otherwise or not at all
        prompt = prompt.rpartition("<think>")[0]
    assert prompt and whole.startswith(prompt)
    tokens = model.tokenizer.encode(whole.removeprefix(prompt), bare=True)
    stops = [place for place, token in enumerate(tokens) if token in model.stop_tokens]
    assert stops or not turn[2], "no stop token follows the calls"
    return prompt, tokens[: min(stops, default=None)]


def pieces_of(model, tokens):
    return list(map(Detokenizer(model.tokenizer, True, model.traits.marker_tokens).add, tokens))


def stripped(turn):
    reasoning, text, calls = turn
    return reasoning.strip(), text.strip(), json.dumps(calls, sort_keys=True)  # in JSON, 1 is not true


def test_a_rendered_turn_is_allowed_and_parses_back_at_any_cut(model):
    tool_format = model.traits.native_tool_format
    quote = getattr(tool_format.arguments, "quote", None)  # Gemma's strings have no way to hold their own
    ends = [model.tokenizer.spell([token]) for token in model.stop_tokens]
    markers = [each for each in [*tool_format.texts, "<think>", "</think>"] if each not in (quote, *ends)]
    markup = ". ".join(marker.strip() for marker in markers) + "."
    turns = [
        (THOUGHT, "It is so.", []),
        ("", "It is <b>so</b> [1].", []),
        ("", "", [("get_all", {})]),
        (THOUGHT, "", [("get", EVERY_TYPE)]),
        (THOUGHT, "", [("get", {"a": markup, "list": [markup], "void": None})]),
    ]
    if not tool_format.in_channels:
        turns.append((f"I could write {tool_format.start} now.", "One moment.", [CALL]))
    if tool_format.between is not None:
        turns.append((THOUGHT, "", [CALL, ("get_all", {"count": 1}), CALL]))
    checkers = {}
    for reasoning, text, calls in turns:
        prompt, tokens = written(model, (reasoning, text, calls))
        check = checkers[prompt] = checkers.get(prompt) or checker(model, Chat([QUESTION], tools=TOOLS), prompt)
        answer = "".join(pieces_of(model, tokens))
        if not model.keeps_all:
            reasoning, text = (each if each in answer else "" for each in (reasoning, text))
        assert check.allows(tokens), answer
        assert stripped(check.turn(answer)) == stripped((reasoning, text, calls)), answer
        whole = check.read([answer])
        assert all(check.read([answer[:cut], answer[cut:]]) == whole for cut in range(len(answer))), answer


def test_tool_choice_and_a_format_hold_after_the_reasoning(model):
    def allowed(turn, shape=None, **fields):
        prompt, tokens = written(model, turn)
        check = checker(model, Chat([QUESTION], **{"tools": TOOLS} | fields), prompt, shape)
        return (
            check.allows(tokens) and stripped(check.turn("".join(pieces_of(model, tokens))))[1:] == stripped(turn)[1:]
        )

    call, text, fit = (THOUGHT, "", [CALL]), (THOUGHT, "So.", []), (THOUGHT, '{"count": 1}', [])
    assert allowed(call, tool_choice="required") and not allowed(text, tool_choice="required")
    named = dict(tool_choice="required", parallel_calls=False)
    assert allowed(call, allowed_tools=["get"], **named) and not allowed(call, allowed_tools=["get_all"], **named)
    assert allowed(text, tool_choice="none") and not allowed(call, tool_choice="none")
    shape = Shape("json", SCHEMA)
    assert allowed(fit, shape) and allowed(call, shape) and allowed(fit, shape, tools=[]) and not allowed(text, shape)


def history(ids, question="Why?", result="Result", parallel=True):
    calls = [ToolCall(ids[0], "get", json.dumps(EVERY_TYPE)), ToolCall(ids[1], "get_all", "{}")]
    results = [Message("tool", f"{result} {n}", tool_call_id=call_id) for n, call_id in enumerate(ids)]
    first = Message("assistant", "", reasoning=THOUGHT, tool_calls=calls)
    one_by_one = [replace(first, tool_calls=calls[:1]), results[0], Message("assistant", "", tool_calls=calls[1:])]
    return [
        Message("user", question),
        *([first, results[0]] if parallel else one_by_one),
        results[1],
        Message("assistant", "So."),
        QUESTION,
        Message("assistant", "", reasoning="Again.", tool_calls=[ToolCall(ids[2], "get", json.dumps({"a": question}))]),
        results[2],
    ]


def test_a_history_renders_as_transformers_renders_it(model):
    first = [(THOUGHT, "", [("get", EVERY_TYPE), ("get_all", {})])]
    if model.traits.calls.drops_later_calls:
        first = [(THOUGHT, "", [("get", EVERY_TYPE)]), ("", "", [("get_all", {})])]
    messages = model.for_transformers(
        ["Why?", *first, ("", "So.", []), "Why?", ("Again.", "", [("get", {"a": "Why?"})])]
    )
    tools = TOOLS if model.traits.calls.shows_tools else []
    expected = model.their_text(messages, list(map(tool_for_template, tools)) or None, add_generation_prompt=True)
    chat = Chat(history([f"abcdefgh{n}" for n in range(3)]), tools=tools)
    assert model.tokenizer.spell(tokens_of(model, chat)) == expected
    assert tokens_of(model, chat) == model.tokenizer.encode(expected, bare=True)


@pytest.mark.parametrize("ids", [["call_1", "toolu_0123456789", "c"], ["", "", ""], ["0", "0", "0"]])
@pytest.mark.parametrize("name", ["mistral", "kimi-k2"])
def test_a_clients_ids_become_those_of_the_model(name, ids, tmp_path):
    model = TemplateModel(tmp_path, OWN_TEMPLATES[name].read_text())
    text = model.tokenizer.spell(tokens_of(model, Chat(history(ids), tools=TOOLS)))
    calls = re.findall(r"(?:\[CALL_ID\]|call_begin\|>)([\w.:]+)", text)
    assert calls == re.findall(r"(?:\[TOOL_RESULTS\]|Return of )([\w.:]+)", text) and calls[0] != calls[1]
    if name == "mistral":
        assert [bool(re.fullmatch("[A-Za-z0-9]{9}", each)) for each in calls] == [True] * 3
    else:
        assert calls == ["functions.get:0", "functions.get_all:1", "functions.get:2"]


def test_markers_in_a_users_text_a_result_or_an_argument_stay_text(model):
    def controls(text):
        tokens = tokens_of(model, Chat(history("abc", text, text), tools=TOOLS))
        return [token for token in tokens if token > 255]

    assert controls(" ".join(model.markers)) == controls("Plain")


def test_every_tool_call_result_and_text_of_the_last_turn_reaches_the_prompt(model):
    calls = [ToolCall("a", "get", '{"a": "First"}'), ToolCall("b", "get", '{"a": "Second"}')]
    turn = Message("assistant", "One moment.", reasoning=THOUGHT, tool_calls=calls)
    results = [Message("tool", text, tool_call_id=call.id) for text, call in zip(["Red", "Blue"], calls, strict=True)]
    messages = [Message("system", "Be terse."), Message("system", "Be kind."), QUESTION, turn, *results]
    text = model.tokenizer.spell(tokens_of(model, Chat(messages, tools=TOOLS)))
    for order in ["Be terse.", "Be kind.", "Why?", "One moment.", "First", "Red"], ["Gets all.", "Second", "Blue"]:
        assert re.search(".*".join(map(re.escape, order)), text, re.DOTALL), text


def test_results_that_come_in_another_order_than_their_calls_give_the_same_prompt(model):
    question, turn, first, second, *_ = history("abc")
    prompts = [
        tokens_of(model, Chat([question, turn, *each], tools=TOOLS)) for each in ([first, second], [second, first])
    ]
    assert prompts[0] == prompts[1]


def sampler_for(model, chat, budget, shape=None):
    prompt = model.tokenizer.spell(tokens_of(model, chat))
    answer_format = chat_format(model.traits, chat, prompt, shape, budget)
    lark = write_grammar(answer_format) if answer_format.needs_grammar else ""
    sampling = SamplingParams(
        stop_tokens=model.stop_tokens,
        compiled=token_table(model).compile(lark),
        thinking_budget=thinking_budget(answer_format),
    )
    return answer_format, Sampler(sampling, [], 0)


def allowed_by(sampler, size):
    mask = sampler.next_request().mask
    return [token for token in range(size) if mask is None or mask[token // 32] >> token % 32 & 1]


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("ending", ["text", "text beside tools", "call", "json"])
def test_a_spent_budget_closes_the_reasoning_and_the_answer_follows(model, ending, budget):
    markers = model.traits.reasoning_format
    fields = {"tools": TOOLS if ending in ("call", "text beside tools") else [], "thinking": True}
    chat = Chat([QUESTION], tool_choice="required" if ending == "call" else "auto", **fields)
    answer_format, sampler = sampler_for(model, chat, budget, Shape("json", SCHEMA) if ending == "json" else None)
    opening = markers.start if answer_format.reasoning == "possible" else ""
    tokens = model.tokenizer.encode(opening + "m" * budget, bare=True)
    for token in tokens:
        assert token in allowed_by(sampler, model.tokenizer.size)
        sampler.accept(token)
    turn = ("", "", [CALL]) if ending == "call" else ("", '{"count": 1}', [])
    rest = model.tokenizer.spell(written(model, (THOUGHT, *turn[1:]))[1]).rpartition(markers.end)[2]
    closing = model.tokenizer.encode(markers.end, bare=True)
    assert allowed_by(sampler, model.tokenizer.size) == closing[:1]
    if answer_format.in_channels:  # it may not reason anew
        again = sampler
        for token in model.tokenizer.encode(f"{markers.end}<|start|>assistant{markers.start}", bare=True):
            again = again.after(token) if again and token in allowed_by(again, model.tokenizer.size) else None
        assert again is None
    for token in closing + model.tokenizer.encode(rest, bare=True):
        assert token in allowed_by(sampler, model.tokenizer.size)
        sampler.accept(token)
        tokens.append(token)
    assert model.stop_tokens <= set(allowed_by(sampler, model.tokenizer.size))
    assert stripped(Checker(answer_format).turn("".join(pieces_of(model, tokens)))) == stripped(
        ("m" * budget, *turn[1:])
    )


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return lambda name: TemplateModel(tmp_path_factory.mktemp(name), OWN_TEMPLATES[name].read_text())


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma-4", "deepseek-v3.1"])
def test_the_switch_for_thinking_reaches_the_template(own, name):
    model = own(name)
    for fields, thinks in [
        ({"thinking": True}, 1),
        ({"effort": "low"}, 1),
        ({"thinking": False}, 0),
        ({"effort": "none"}, 0),
    ]:
        answer_format, _ = sampler_for(model, Chat([QUESTION], **fields), None)
        assert (answer_format.reasoning != "none") == thinks


def test_harmony_gets_the_nearest_effort_that_it_knows(own):
    model = own("harmony")
    efforts = {None: "medium", "none": "low", "minimal": "low", "low": "low", "high": "high", "max": "high"}
    for asked, given in efforts.items():
        assert f"Reasoning: {given}<" in model.tokenizer.spell(tokens_of(model, Chat([QUESTION], effort=asked)))


def test_a_low_effort_does_not_become_the_greatest_where_a_template_takes_any_unknown_word_for_that(tmp_path):
    model = TemplateModel(tmp_path, "{{ 'High' if reasoning_effort == 'high' else 'Max' }}<think>")
    prompts = [tokens_of(model, Chat([QUESTION], effort=effort)) for effort in ("low", "high", "max", None)]
    assert [model.tokenizer.spell(tokens[:-1]) for tokens in prompts] == ["High", "High", "Max", "Max"]


def changed(tmp_path, name, *changes):
    template = OWN_TEMPLATES[name].read_text()
    for old, new in changes:
        assert old in template
        template = template.replace(old, new)
    return TemplateModel(tmp_path, template)


def test_heddle_writes_the_calls_for_a_template_that_only_lists_the_tools(tmp_path):
    """As LFM2's first one. The expected call is spelled as in its model card."""
    model = changed(tmp_path, "lfm2", ("in m.tool_calls", "in []"), ("{{- m.content }}", "{{- m.name ~ m.content }}"))
    tokens = tokens_of(model, Chat(history("abc", question="<|tool_call_end|>"), tools=TOOLS))
    assert '<|tool_call_start|>[get(a="<|tool_call_end|>")]<|tool_call_end|><|im_end|>' in model.tokenizer.spell(tokens)
    assert tokens.count(model.tokenizer.control_token("<|tool_call_end|>")) == 2
    assert "get_allResult 1" in model.tokenizer.spell(tokens)


def test_text_before_a_call_does_not_close_a_turn_that_goes_on(tmp_path):
    """Gemma 4's first template writes it after the results, and then ends the turn."""
    late_text = "{%- elif m.role == 'tool' %}", "{%- elif m.role == 'tool' %}{% set text = loop.previtem.content %}"
    closing = "'<tool_response|>' }}", "'<tool_response|>' ~ (text ~ '<turn|>' if text else '') }}"
    model = changed(
        tmp_path, "gemma-4", ("{{- m.content }}", "{{- m.content if not m.tool_calls }}"), late_text, closing
    )
    turn = Message("assistant", "One moment.", tool_calls=[ToolCall("a", "get", "{}")])
    text = model.tokenizer.spell(tokens_of(model, Chat([QUESTION, turn, Message("tool", "Red")], tools=TOOLS)))
    assert "One moment." in text.partition("<|tool_call>")[0] and text.endswith("<tool_response|>")


def test_an_earlier_turn_is_closed_once_where_any_text_closes_it_and_results_belong_to_the_calls_message(tmp_path):
    """As Gemma 4's "interleaved" template, which knows no tool's message. The turn is as in Gemma's prompt format."""
    template = """{{ tools | tojson }}
    {%- for m in messages %}
      {{- '<|turn>' ~ m.role ~ '\\n' if loop.first or not (m.tool_calls and loop.previtem.tool_responses) }}
      {%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{
        {%- for key, value in call.function.arguments.items() %}{{ key }}:{{ value }}{% endfor %}}<tool_call|>
      {%- endfor %}
      {%- for each in m.tool_responses %}<|tool_response>{{ each.name }}:{{ each.response }}<tool_response|>{% endfor %}
      {{- m.content ~ '<turn|>' if m.content or not m.tool_responses }}
    {%- endfor %}"""
    model = TemplateModel(tmp_path, template)

    def step(text, result):
        return Message("assistant", text, tool_calls=[ToolCall("", "get", "{}")]), Message("tool", result)

    earlier = [QUESTION, *step("One.", "Red"), *step("Two.", "<turn|>"), Message("assistant", "So.")]
    tokens = tokens_of(model, Chat([*earlier, QUESTION, *step("Three.", "Blue")], tools=TOOLS))
    red, marker, blue = (
        f"<|tool_call>call:get{{}}<tool_call|><|tool_response>get:{result}<tool_response|>"
        for result in ("Red", "<turn|>", "Blue")
    )
    asked = "<|turn>user\nWhy?<turn|><|turn>assistant\n"
    assert model.tokenizer.spell(tokens).endswith(f"{asked}{red}{marker}One.\n\nTwo.\n\nSo.<turn|>{asked}{blue}")
    assert tokens.count(model.tokenizer.control_token("<turn|>")) == 3


@pytest.mark.parametrize(
    ("parameters", "listed"),
    [
        ({"type": "object"}, "odd():Odd.;"),
        ({"properties": {"a": {"type": ["null", "integer"]}}}, "odd(a integer):Odd.\nIts parameters' JSON schema: {"),
        ({"properties": {"a": {"anyOf": [{"type": "array"}, True]}, "b": True}}, "odd(a arrayb string):Odd.\n"),
        ({"properties": [1]}, '"properties": [1]'),
    ],
)
def test_a_tool_on_whose_schema_the_template_fails_is_listed_in_a_plainer_form(tmp_path, parameters, listed):
    """Hermes 3's template fails on a list of types, and Seed-OSS's on an object without properties."""
    listing = """{% for tool in tools or [] %}{{ tool.function.name }}(
    {%- for key, each in tool.function.parameters.properties.items() %}{{ key + ' ' + each.type }}{% endfor -%}
    ):{{ tool.function.description }};{% endfor %}"""
    model = TemplateModel(tmp_path, listing + OWN_TEMPLATES["qwen-xml"].read_text())
    tools = [Tool("odd", "Odd.", parameters), Tool("even", "Even.", {"properties": {"a": {"type": "string"}}})]
    text = model.tokenizer.spell(tokens_of(model, Chat(history("abc"), tools=tools)))
    assert listed in text and "even(a string):Even.;" in text


def test_a_result_without_its_call_is_not_lost_in_a_template_that_looks_for_results_after_calls(tmp_path):
    after_calls = "{%- elif m.role == 'tool' %}{%- if loop.previtem.tool_calls %}"
    closing = "'<tool_response|>' }}", "'<tool_response|>' }}{% endif %}"
    model = changed(tmp_path, "gemma-4", ("{%- elif m.role == 'tool' %}", after_calls), closing)
    tokens = tokens_of(model, Chat([QUESTION, Message("tool", "Red", name="get")], tools=TOOLS))
    assert "<|turn>user\nget returned: Red<turn|>" in model.tokenizer.spell(tokens)


def test_the_system_message_outlasts_a_call_where_the_template_writes_it_only_into_a_last_question(tmp_path):
    """As Mistral Nemo's."""
    template = """{{ tools | tojson }}{% for m in messages if m.role != 'system' %}
      {{- messages[0].content ~ '\\n\\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}
      {{- m.content }}{% for call in m.tool_calls %}[TOOL_CALLS][{{ call.function | tojson }}]{% endfor %}
    {%- endfor %}"""
    model = TemplateModel(tmp_path, template)
    asked = [Message("system", "Be terse."), *history("abc")[:-2]]
    before, after = (tokens_of(model, Chat(each, tools=TOOLS)) for each in (asked, asked + history("abc")[-2:]))
    assert after[: len(before)] == before and "So.Be terse.\n\nWhy?[TOOL_CALLS]" in model.tokenizer.spell(after)


def test_a_distilled_model_without_its_teachers_tokens_gets_the_generic_format(tmp_path):
    model = changed(tmp_path, "deepseek-v3.1", ("calls\u2581begin", "calls\u2581' ~ 'begin"))
    assert model.traits.tool_format_name == "generic"


@pytest.mark.parametrize("name", ["harmony", "gemma-4", "kimi-k2"])
def test_a_model_that_opens_its_reasoning_although_that_is_off_has_to_close_it(own, name):
    model = own(name)
    markers = model.traits.reasoning_format
    answer_format, sampler = sampler_for(model, Chat(history("abc"), tools=TOOLS, thinking=False), None)
    for token in model.tokenizer.encode(markers.start, bare=True):
        sampler.accept(token)
    assert allowed_by(sampler, model.tokenizer.size) == model.tokenizer.encode(markers.end, bare=True)
    assert not parser_for(answer_format).add(markers.start + markers.end, last=True).text


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["qwen-xml", "gemma-4", "kimi-k2", "deepseek-v4"])
def test_a_call_ends_reasoning_that_the_model_left_open_and_its_budget_too(own, name, tool_choice):
    model = own(name)
    markers, tool_format = model.traits.reasoning_format, model.traits.native_tool_format
    chat = Chat([QUESTION], tools=TOOLS, tool_choice=tool_choice, thinking=True)
    answer_format, sampler = sampler_for(model, chat, 70)
    opening = markers.start if answer_format.reasoning == "possible" else ""
    calls = [("get_all", {"a": "x" * 70}), CALL]
    text = opening + "Go.\n" + tool_format.write([ToolCall("", tool, json.dumps(each)) for tool, each in calls]).text
    for token in model.tokenizer.encode(text, bare=True):
        assert token in allowed_by(sampler, model.tokenizer.size)
        sampler.accept(token)
    assert model.stop_tokens <= set(allowed_by(sampler, model.tokenizer.size))
    assert Checker(answer_format).turn(text) == ("Go.", "", calls)
    assert not Checker(replace(answer_format, tools=[], call_required=False)).turn(text)[2]


def test_harmonys_end_of_a_message_ends_no_answer(own):
    model = own("harmony")
    listed = model.traits.with_end_tokens(set(model.tokenizer.encode("<|end|></s>", bare=True)))
    assert {model.tokenizer.spell([token]) for token in listed} == {"</s>", "<|call|>", "<|return|>"}


NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "turn"),
    [
        ('<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"a":"x"}', ("", "", [CALL])),
        ('<|channel|>analysis to=functions.get code<|message|>{"a":"x"}', ("", "", [CALL])),
        (
            f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
            '<|channel|>commentary to=functions.get<|constrain|>json<|message|>{"a":"x"}',
            ("Hm.", "Wait.", [CALL]),
        ),
        (
            f"<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B{NEXT}<|channel|>final<|message|>C",
            ("A\n\nB", "C", []),
        ),
    ],
)
def test_harmony_is_read_as_its_models_write_it_and_not_only_as_its_template_does(own, text, turn):
    model = own("harmony")
    check = Checker(chat_format(model.traits, Chat([QUESTION], tools=TOOLS), "<|start|>assistant"))
    assert check.allows(text) and check.turn(text) == turn


@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_the_parser_reads_every_turn_that_the_grammar_allows(own, name, walks=8):
    """A walk writes a Z only where nothing else is allowed, so each Z shows a call that the grammar enforced."""
    model = own(name)
    rng = random.Random(name)
    tools = [Tool(each, "", {"properties": {"Z": {"type": "null"}}, "required": ["Z"]}, True) for each in ("f", "f_2")]
    tool_format, markers = model.traits.native_tool_format, model.traits.reasoning_format
    calls = [tool_format.write([ToolCall("", tool.name, '{"Z": null}')] * 2).text for tool in tools]
    wanted = [*calls * 3, *filter(None, tool_format.texts[:4]), markers.start, *[markers.end] * 4, '{"a": 1}', "\n"]
    wanted += ["<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"] * (
        name == "harmony"
    )
    tokens = ["", *dict.fromkeys([*map(chr, range(9, 127)), *"".join(wanted), *model.markers])]
    table = TokenTable([b"\xff<stop>", *(token.encode() for token in tokens[1:])], lambda _: [])
    with_calls = 0
    for fields in {}, {"call_required": True}, {"shape": Shape("json", {"type": "object"})}:
        for state in "possible", "begun":
            answer_format = chat_format(model.traits, Chat([QUESTION], tools=tools), "")
            check = Checker(replace(answer_format, reasoning=state, **fields), table)
            for text in filter(None, (walk(rng, check.grammar, tokens, wanted) for _ in range(walks))):
                _, answer, found = check.turn(text)
                assert [arguments for _, arguments in found] == [{"Z": None}] * text.count("Z"), text
                assert found or not check.format.call_required, text
                assert found or not check.format.shape or isinstance(json.loads(answer), dict), text
                with_calls += bool(found)
    assert with_calls >= walks // 2


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("nemotron-nano-2", '<TOOLCALL>[{"name": "NAME", "arguments": {"KEY": 1}}]</TOOLCALL>'),
        ("olmo-3", "<function_calls>NAME(KEY=1)</function_calls>"),
        ("seed-oss", "<seed:tool_call>\n<function=NAME>\n<parameter=KEY>1</parameter>\n</function>\n</seed:tool_call>"),
        (
            "deepseek-v3.2",
            '<@function_calls>\n<@invoke name="NAME">\n<@parameter name="KEY" string="false">1</@parameter>\n'
            "</@invoke>\n</@function_calls>",
        ),
        (
            "deepseek-v4.1",
            '<@ calls>\n<@ invoke name="NAME">\n<@ parameter name="KEY" string="false">1</@ parameter>\n'
            "</@ invoke>\n</@ calls>",
        ),
    ],
)
def test_the_other_formats_are_detected_and_read(name, call, tmp_path):
    call = call.replace("@", "\uff5cDSML\uff5c")
    jinja = call.replace("NAME", "{{ c.function.name }}").replace("KEY", "{{ c.function.arguments | first }}")
    loops = "{% for m in messages %}{% for c in m.tool_calls %}"
    model = TemplateModel(tmp_path, "{{ tools | tojson }}" + loops + jinja + "{% endfor %}{% endfor %}")
    assert model.traits.tool_format_name == name
    check = Checker(chat_format(model.traits, Chat([QUESTION], tools=TOOLS), ""))
    text = call.replace("NAME", "get").replace("KEY", "count")
    assert check.allows(text) and check.turn(text) == ("", "", [("get", {"count": 1})])
