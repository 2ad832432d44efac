"""A loop of tool calls in a family's own format, through a real server and the official client of each dialect."""

import itertools
import json

import anthropic
import ollama
import openai
import pytest
from template_models import OWN_TEMPLATES, TemplateModel
from tokenizers import pre_tokenizers

from support import fetch, write_reciter

SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string"}, "note": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["zip"],
}
FUNCTION = {"name": "get", "description": "Gets.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"zip": "1234", "note": "a </parameter> b, é", "days": 2}
THOUGHT = "Let me see."
USER = [{"role": "user", "content": "Why?"}]
TURN = THOUGHT, "", [("get", ARGUMENTS)]
IN_DEFAULT_RUN = "qwen-xml", "harmony"


def write_caller(folder, name):
    """A model that answers with TURN as its template writes it, in tokens that no prompt has, and then stops."""
    model = TemplateModel(folder, OWN_TEMPLATES[name].read_text())
    switches = dict(enable_thinking=True, thinking=True)
    prompt = model.their_text(USER, TOOLS, add_generation_prompt=True, **switches)
    whole = model.their_text(model.for_transformers(["Why?", TURN]), TOOLS, **switches)
    tokens = model.tokenizer.encode(whole.removeprefix(prompt), bare=True)
    stop = next(token for token in tokens if token in model.stop_tokens)
    answer = model.tokenizer.spell(tokens[: tokens.index(stop)])
    # It is cut only within free text. Elsewhere the grammar may force the tokens that the tokenizer would give.
    cuts = [0, answer.index(" me"), answer.index(" see"), answer.index("34"), answer.index(" b,"), None]
    chain = [model.tokenizer.encode(prompt, bare=True)[-1]]
    file = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    vocabulary |= {added["content"]: added["id"] for added in file["added_tokens"]}
    for start, end in itertools.pairwise(cuts):
        [(piece, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(
            answer[start:end]
        )
        chain.append(vocabulary.setdefault(piece, len(vocabulary)))
    (folder / "tokenizer.json").write_text(json.dumps(file))
    write_reciter(folder, [*chain, stop], len(vocabulary) + 1)
    return model


@pytest.fixture(
    scope="module",
    params=[name if name in IN_DEFAULT_RUN else pytest.param(name, marks=pytest.mark.full) for name in OWN_TEMPLATES],
)
def served(request, heddle_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    model = write_caller(folder, request.param)
    server = heddle_server("--served-model-name", "m", "--temperature", "0", "--max-context", "2048", model=folder)
    yield server.url, model
    server.stop()


def chat(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0, _strict_response_validation=True)
    fields = dict(model="m", tools=TOOLS, reasoning_effort="medium", max_tokens=9)
    [choice] = client.chat.completions.create(messages=USER, **fields).choices
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(messages=USER, stream=True, **fields)]
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert (
        "".join(each.function.arguments for delta in deltas for each in delta.tool_calls or ())
        == call.function.arguments
    )
    messages = [*USER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Result 0"}]
    usage = client.chat.completions.create(messages=messages, **fields).usage
    return choice.message.reasoning, call.function.name, json.loads(call.function.arguments), usage.prompt_tokens


def responses(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)
    tools = [{"type": "function", "strict": False, **FUNCTION}]
    fields = dict(model="m", tools=tools, reasoning={"effort": "medium"}, max_output_tokens=16)
    with client.responses.stream(input=USER, **fields) as stream:
        streamed = "".join(event.delta for event in stream if event.type == "response.function_call_arguments.delta")
    reasoning, call = client.responses.create(input=USER, **fields).output
    assert streamed == call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Result 0"}
    usage = client.responses.create(input=[*USER, reasoning, call, result], **fields).usage
    return reasoning.content[0].text, call.name, json.loads(call.arguments), usage.input_tokens


def messages(url):
    client = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0, _strict_response_validation=True)
    tools = [{"name": "get", "description": "Gets.", "input_schema": SCHEMA}]
    fields = dict(model="m", tools=tools, thinking={"type": "adaptive"}, max_tokens=9)
    with client.messages.stream(messages=USER, **fields) as stream:
        streamed = stream.get_final_message()
    reply = client.messages.create(messages=USER, **fields)
    thinking, call = reply.content
    assert reply.stop_reason == "tool_use" and streamed.content[1].input == call.input
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Result 0"}
    history = [*USER, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    usage = client.messages.create(messages=history, **fields).usage
    return thinking.thinking, call.name, call.input, usage.input_tokens + usage.cache_read_input_tokens


def ollama_chat(url):
    client = ollama.Client(url)
    fields = dict(tools=TOOLS, think=True, options={"num_predict": 9})
    reply = client.chat("m", USER, **fields).message
    streamed = [
        call for part in client.chat("m", USER, stream=True, **fields) for call in part.message.tool_calls or ()
    ]
    [call] = reply.tool_calls
    assert [each.function for each in streamed] == [call.function]
    last = client.chat("m", [*USER, reply, {"role": "tool", "tool_name": "get", "content": "Result 0"}], **fields)
    return reply.thinking, call.function.name, call.function.arguments, last.prompt_eval_count


@pytest.mark.parametrize("dialect", [chat, responses, messages, ollama_chat])
def test_a_client_gets_the_reasoning_and_the_call_and_sends_them_back(served, dialect):
    url, model = served
    *turn, prompt_length = dialect(url)
    assert turn == [THOUGHT, "get", ARGUMENTS]
    if model.traits.calls.shows_tools:
        history = model.for_transformers(["Why?", TURN])
        prompt = model.their_text(history, TOOLS, add_generation_prompt=True, enable_thinking=True, thinking=True)
        assert prompt_length == len(model.tokenizer.encode(prompt, bare=True))


def test_a_budget_ends_the_reasoning(served):
    body = {"messages": USER, "reasoning_effort": "low", "thinking_token_budget": 1, "max_tokens": 4}
    [choice] = fetch(f"{served[0]}/v1/chat/completions", body)[1]["choices"]
    assert choice["message"]["reasoning"] in ("Let", "Let me")  # the first token may also hold the opening marker
