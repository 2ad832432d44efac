"""Formats and reasoning on a toy model. Its weights are random, so only the masks can make an answer valid."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import ollama
import openai
import psutil
import pytest

from heddle.core.toy import CHAT_TEMPLATE, toy_model, toy_tokenizer
from streams import SABOTAGED
from support import fetch, send

USER = [{"role": "user", "content": "Hi"}]
END_THINK = 259
SWITCH = "{{ reasoning_effort }}{{ '<think>\n' if enable_thinking else '<think></think>' }}"
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}


@pytest.fixture(scope="module")
def server(heddle_server, tmp_path_factory):
    """It has spare output rows, a slowed engine, and a template with a switch for thinking."""
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE + SWITCH
    tokenizer.save_pretrained(folder)
    toy_model(vocab_size=300).save_pretrained(folder)
    return heddle_server("--served-model-name", "toy", model=folder, env=SABOTAGED, cwd=folder)


def chat(server, **fields):
    return fetch(f"{server.url}/v1/chat/completions", {"messages": USER, "seed": 1, "max_tokens": 300} | fields)


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def random_schema(chance, depth=0):
    def inner():
        return random_schema(chance, depth + 1)

    low = chance.randint(-50, 50)
    names = chance.sample(["a", "name", "é", 'q"', "two words", "$ref", "type"], 3)
    leaves = [
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 999)},
        {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 500},
        {"type": "number", "minimum": low, "maximum": low + 1.5},
        {"type": "string", "minLength": chance.randint(0, 3), "maxLength": 6},
        {"type": "string", "pattern": "^[A-F]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": chance.choice(["date", "ipv4", "uuid"])},
        {"type": ["boolean", "null"]},
        {"enum": [low, "a\nb", None, [1], "🙂"]},
        {"const": {"fixed": low}},
        {"$ref": "#/$defs/list"},
    ]
    if depth == 2 or chance.random() < 0.1 + 0.4 * depth:
        return chance.choice(leaves)
    closed = {"type": "object", "additionalProperties": False}
    return chance.choice(
        [
            closed | {"properties": {name: inner() for name in names}, "required": names[: chance.randint(0, 3)]},
            closed | {"patternProperties": {"^x[0-9]$": inner()}},
            {"type": "array", "items": inner(), "minItems": chance.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": [inner(), inner()], "items": False},
            {"anyOf": [inner(), inner()]},
        ]
    )


def test_every_finished_answer_fits_its_schema(server):
    link = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/list"}]}
    definitions = {"$defs": {"list": ENDLESS | {"properties": {"next": link}, "additionalProperties": False}}}
    chance = random.Random(0)
    schemas = []
    while len(schemas) < 240:
        if (schema := random_schema(chance) | definitions) not in schemas:
            schemas.append(schema)
    with ThreadPoolExecutor(80) as pool:
        replies = list(pool.map(lambda seed: chat(server, seed=seed, **fitting(schemas[seed])), range(len(schemas))))
    finished = 0
    for schema, (status, reply) in zip(schemas, replies, strict=True):
        assert status == 200, (schema, reply)
        if (choice := reply["choices"][0])["finish_reason"] == "stop":
            finished += 1
            jsonschema.validate(
                json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
            )
    print(f"{finished} of {len(schemas)} finished")
    assert finished > 200


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\d{3}/[a-c]é", "[0-9]{3}/[a-c]é"),
        ("choice", ["yes", "yes 🙂", 'no "'], 'yes|yes 🙂|no "'),
        ("grammar", 'root ::= "a" digit digit\ndigit ::= [0-9]', "a[0-9][0-9]"),
        ("grammar", 'start: "(" NUMBER ")"\nNUMBER: /[1-9]{2}/', r"\([1-9]{2}\)"),
        ("json", '{"type": "boolean"}', "true|false"),
    ],
)
def test_vllms_fields_hold_chats_and_completions(server, kind, value, pattern):
    choices = chat(server, n=4, structured_outputs={kind: value})[1]["choices"]
    body = {"prompt": "Hi", "n": 4, "seed": 1, f"guided_{kind}": value}
    choices += fetch(f"{server.url}/v1/completions", body)[1]["choices"]
    for choice in choices:
        assert re.fullmatch(pattern, choice["text"] if "text" in choice else choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


def tool(parameters, **more):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters} | more}]}


def chain(length):
    links = {f"d{n}": ENDLESS | {"properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (fitting({"type": "colour"}), "response_format", "colour"),
        (fitting({"$ref": "#/$defs/absent"}), "response_format", "absent"),
        (fitting({"$ref": "file:///absent.json"}), "response_format", "absent.json"),
        (fitting({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "Unsatisfiable"),
        (fitting(UNIQUE), "response_format", "uniqueItems"),
        (fitting({"$ref": "#"}), "response_format", "endless"),
        (fitting(ENDLESS), "response_format", "endless"),
        (fitting(chain(5000)), "response_format", "nested too deeply"),
        (fitting({"enum": list(range(300_000))}), "response_format", "the most is"),
        (fitting({"properties": {str(n): {} for n in range(60_000)}}), "response_format", "too large"),
        (
            {"guided_grammar": "start: " + "".join(f"r{n}\nr{n}: " for n in range(9000)) + '"a"'},
            "guided_grammar",
            "deep",
        ),
        ({"guided_json": "{"}, "guided_json", "Expecting"),
        ({"guided_regex": "(a"}, "guided_regex", "regex"),
        ({"guided_grammar": "start: absent"}, "guided_grammar", "absent"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "only one"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "the grammar ends"),
        (tool(ENDLESS, strict=True), "tools", "(f): `$ref` at #/properties/next/$ref makes the schema endless"),
        (tool({"properties": {"a": {"type": "colour"}}}, strict=True), "tools", "(f): `type` at #/properties/a/type"),
        (tool({"type": "string"}, strict=True), "tools", "object"),
        (tool(UNIQUE, strict=True), "tools", "uniqueItems"),
        (tool({}, name="a" * 300), "tools", "1 to 256"),
        (tool({}) | {"tool_choice": {"function": {"name": "g"}}}, "tool_choice", "not among"),
    ],
)
def test_a_bad_format_or_tool_is_a_400_that_names_its_cause(server, fields, param, cause):
    status, body = chat(server, stream=True, **fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert cause in body["error"]["message"]


def test_an_object_with_600_optional_properties_gets_a_valid_answer(server):
    schema = COLOUR | {"properties": {f"p{n}": {"type": "null"} for n in range(600)}, "required": []}
    status, body = chat(server, **fitting(schema))
    assert status == 200, body
    jsonschema.validate(json.loads(body["choices"][0]["message"]["content"]), schema)


def test_a_grammar_that_fails_only_within_the_answer_is_a_400(server):
    alternatives = " | ".join(f'"b" "{number}"' for number in range(9000))
    status, body = chat(server, guided_grammar=f"start: /[xy]/ /[xy]/ ({alternatives})")
    assert status == 400
    assert "too complex to follow" in body["error"]["message"]


def test_a_required_call_is_valid_or_cut_and_no_stop_string_ends_it(server):
    fields = tool(COLOUR) | {"tool_choice": "required", "parallel_tool_calls": False, "stop": ["col", "\n"]}
    [choice], [cut] = (chat(server, max_tokens=limit, **fields)[1]["choices"] for limit in (300, 45))
    [call] = choice["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), COLOUR)
    assert (choice["finish_reason"], choice["message"]["content"], cut["finish_reason"]) == (
        "tool_calls",
        None,
        "length",
    )
    assert chat(server, tool_choice="required", max_tokens=1, **tool(UNIQUE))[0] == 200


def test_parallel_calls_stream_with_their_own_indexes_and_ids(server):
    fields = dict(model="toy", messages=USER, seed=2, tool_choice="required", logit_bias={257: -100}, max_tokens=600)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    whole = client.chat.completions.create(**fields, **tool(COLOUR)).choices[0].message.tool_calls
    chunks = client.chat.completions.create(**fields, **tool(COLOUR), stream=True)
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert len({piece.id for piece in pieces if piece.id}) == sum(bool(piece.id) for piece in pieces) == len(whole) > 1
    for index, call in enumerate(whole):
        assert "".join(piece.function.arguments for piece in pieces if piece.index == index) == call.function.arguments


def test_reasoning_goes_to_each_dialects_field_and_the_schema_applies_after_it(server):
    sampling = {"seed": 3, "logit_bias": {END_THINK: 3}}
    base = dict(model="toy", messages=USER)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.chat.completions.create(**base, reasoning_effort="low", **fitting(COLOUR), **sampling)
    expected = reply.choices[0].message.reasoning_content, reply.choices[0].message.content
    assert expected[0] and 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    jsonschema.validate(json.loads(expected[1]), COLOUR)
    form = {"type": "json_schema", "schema": COLOUR}
    fields = dict(model="toy", input=USER, reasoning={"effort": "low"}, text={"format": form | {"name": "it"}})
    with client.responses.stream(**fields, extra_body=sampling) as stream:
        assert tuple(item.content[0].text for item in stream.get_final_response().output) == expected
    fields = dict(thinking={"type": "adaptive"}, output_config={"effort": "low", "format": form}, max_tokens=999)
    with anthropic.Anthropic(base_url=server.url, api_key="none").messages.stream(
        **base, **fields, extra_body=sampling
    ) as stream:
        thought, text = stream.get_final_message().content
    assert (thought.thinking, text.text) == expected
    message = ollama.Client(server.url).chat(**base, think="low", format=COLOUR, options=sampling).message
    assert (message.thinking, message.content) == expected


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "\n<think></think>"),
        ({"reasoning_effort": "none"}, "none<think></think>"),
        ({"reasoning_effort": "high"}, "high<think>\n"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "\n<think>\n"),
    ],
)
def test_the_switches_reach_the_template(server, fields, ending):
    tokens = fetch(f"{server.url}/tokenize", {"messages": USER} | fields)[1]["tokens"]
    assert fetch(f"{server.url}/detokenize", {"tokens": tokens})[1]["prompt"].endswith(ending)


def test_a_failure_within_a_stream_is_an_error_to_each_client(server):
    hopeless = {"min_tokens": 1, "stop_token_ids": list(range(260))}
    base = dict(model="toy", stream=True)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    kinds = []
    with pytest.raises(openai.APIError, match="ruled out"):
        kinds.extend(event.type for event in client.responses.create(input="Hi", extra_body=hopeless, **base))
    assert kinds[-1] == "response.failed"
    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    with pytest.raises(anthropic.APIStatusError, match="ruled out") as caught:
        list(claude.messages.create(messages=USER, max_tokens=9, extra_body=hopeless, **base))
    assert caught.value.body["error"]["type"] == "api_error"
    with pytest.raises(ollama.ResponseError, match="ruled out"):
        list(ollama.Client(server.url).chat(messages=USER, options=hopeless, **base))


def test_a_stream_with_a_schema_survives_a_killed_worker(server):
    schema = {"type": "array", "items": COLOUR, "minItems": 8, "maxItems": 8}
    expected = chat(server, max_tokens=999, **fitting(schema))[1]["choices"][0]["message"]["content"]
    pieces = []
    [worker] = [child for child in psutil.Process(server.process.pid).children() if "worker" in child.cmdline()[-2]]
    with send(
        f"{server.url}/v1/chat/completions", {"messages": USER, "seed": 1, "stream": True} | fitting(schema)
    ) as lines:
        for line in (line for line in lines if line.startswith(b"data: {")):
            pieces.append(json.loads(line[6:])["choices"][0]["delta"].get("content", ""))
            if len(pieces) == 10:
                worker.kill()
    assert "".join(pieces) == expected
    jsonschema.validate(json.loads(expected), schema)
    server.wait_for("Restarting, with 1 choices")
