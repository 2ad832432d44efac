"""The largest bodies that each route takes, in several shapes, and some beyond the limits. `stalls.py` sends them."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from heddle.api.http.body import MAX_BODY, MAX_TEXT
from heddle.api.inputs.json_values import HEAVY, MAX_VALUES, count_values

Body = dict[str, Any]
Case = tuple[str, str, Callable[[], Body]]  # the route, the shape's name, and what makes the body

ROOM = MAX_TEXT - 4096  # bytes for a body's one large part
SENTENCE = "The quick brown fox, aged 12, jumps over the lazy dog. "
BRIEF = {"max_tokens": 1, "max_new_tokens": 1, "options": {"num_predict": 1}, "temperature": 0}
QUESTION = {"role": "user", "content": "Why?"}
OPENAI_CHATS = "/v1/chat/completions", "/chat/completions", "/chat"

TEXTS: dict[str, Callable[[], str]] = {
    "prose": lambda: SENTENCE * (ROOM // len(SENTENCE)),
    "prose that fits": lambda: SENTENCE * 6000,
    "digits": lambda: "7" * ROOM,
    "spaces": lambda: " " * ROOM,
    "one word": lambda: "a" * ROOM,
    "one word as long as images may be": lambda: "a" * (MAX_BODY - 4096),
    "escapes": lambda: '\n"' * (ROOM // 4),
    "an emoji at the end": lambda: SENTENCE * (ROOM // len(SENTENCE) - 1) + "🙂",
    "control tokens": lambda: "<|im_end|>" * (ROOM // 10),
}
USUAL_TEXTS = "prose", "prose that fits", "escapes"
MAIN_ROUTES = "/v1/chat/completions", "/v1/completions", "/tokenize", "/v1/embeddings", "/v1/rerank"  # get all texts
TEXT_PLACES: dict[str, Callable[[str], Body]] = {
    **dict.fromkeys([*OPENAI_CHATS, "/v1/messages", "/v1/messages/count_tokens", "/api/chat"], lambda text: {
        "messages": [{"role": "user", "content": text}]
    }),
    **dict.fromkeys(["/v1/completions", "/tokenize", "/generate", "/api", "/prompt", "/embedding", "/api/generate"],
        lambda text: {"prompt": text}),
    "/v1/responses": lambda text: {"input": text},
    "/v1/embeddings": lambda text: {"input": text, "truncate": True},
    "/api/embed": lambda text: {"input": text, "model": "embedder"},
    "/api/embeddings": lambda text: {"prompt": text, "model": "embedder"},
    **dict.fromkeys(["/v1/rerank", "/v2/rerank"], lambda text: {
        "query": text, "documents": ["A cat sits."] * 8, "truncate": True
    }),
    **dict.fromkeys(["/api/show", "/api/pull"], lambda text: {"model": text}),
}  # fmt: skip


def cases() -> Iterator[Case]:
    for route, place in TEXT_PLACES.items():
        for name in TEXTS if route in MAIN_ROUTES else USUAL_TEXTS:
            yield route, name, functools.partial(lambda place, text: BRIEF | place(text()), place, TEXTS[name])
        yield route, "too many values", functools.partial(lambda place: place("a") | {"x": [[]] * (ROOM // 3)}, place)
    for route, name, make in [*_chats(), *_agents(), *_lists(), *_replies()]:
        yield route, name, functools.partial(lambda make: BRIEF | make(), make)


def _chats() -> Iterator[Case]:
    turns = [QUESTION, {"role": "assistant", "content": "Because."}]
    part = {"type": "text", "text": "Why?"}
    for route in (*OPENAI_CHATS, "/tokenize", "/v1/messages", "/v1/messages/count_tokens", "/api/chat"):
        yield route, "user messages in a row", lambda: {"messages": _most([QUESTION])}
        yield route, "turns", lambda: {"messages": [*_most(turns), QUESTION]}
        yield route, "turns that fit", lambda: {"messages": [*turns * 6000, QUESTION]}
        yield route, "the most turns that are rendered", lambda: {"messages": [*turns * 16_383, QUESTION]}
        if route != "/api/chat":
            yield route, "parts", lambda: {"messages": [{"role": "user", "content": _most([part])}]}
    yield "/api/chat", "turns to truncate", lambda: {"messages": [*_most(turns), QUESTION], "truncate": True}
    yield "/v1/responses", "turns", lambda: {"input": [*_most(turns), QUESTION]}
    yield "/api", "turns", lambda: {"prompt": "Why?", "history": _most([["Why?", "Because."]])}
    for field in "reasoning_content", "name":
        make = functools.partial(lambda field: {"messages": [QUESTION, turns[1] | {field: TEXTS["prose"]()}]}, field)
        yield OPENAI_CHATS[0], field, make
    yield OPENAI_CHATS[0], "template variables", lambda: {"messages": [QUESTION], "chat_template_kwargs": _keys(0)}


def _agents() -> Iterator[Case]:
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    nested = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}

    def chat(**fields: Any) -> Body:
        return {"messages": [QUESTION, {"role": "assistant", **fields}, QUESTION]}

    def with_tools(*schemas: Body) -> Body:
        tools = [{"function": {"name": f"t{index}", "parameters": each}} for index, each in enumerate(schemas)]
        return {"messages": [QUESTION], "tools": tools}

    def long_arguments() -> Body:
        return chat(tool_calls=[{"function": {"name": "look", "arguments": '{"a":[' + "[]," * (ROOM // 3) + "1]}"}}])

    yield "/v1/responses", "calls", lambda: {"input": [QUESTION, *_most([call])]}
    yield "/v1/responses", "tools", lambda: {"input": "Why?", "tools": _most([{"type": "function", "name": "a"}])}
    yield "/v1/messages", "calls", lambda: chat(content=_most([use]))
    yield OPENAI_CHATS[0], "calls", lambda: chat(tool_calls=_most([nested]))
    yield OPENAI_CHATS[0], "JSON within a call's arguments", long_arguments
    yield OPENAI_CHATS[0], "a schema's properties", lambda: with_tools({"properties": _keys({})})
    yield OPENAI_CHATS[0], "512 tools, 128 choices", lambda: with_tools(*[{"properties": {"a": {}}}] * 512) | {"n": 128}
    yield "/v1/completions", "a long regex", lambda: {"prompt": "a", "guided_regex": "a" * ROOM}
    yield "/v1/completions", "many choices", lambda: {"prompt": "a", "guided_choice": _most(["abc"])}


def _lists() -> Iterator[Case]:
    bias = {str(token): 1 for token in range(1024)}
    stops = [" the" * 255 + str(number) for number in range(64)]
    the = {"logit_bias": {"260": 100}, "max_tokens": 2000}  # it answers " the" again and again
    yield "/v1/completions", "token ids", lambda: {"prompt": _most([12345])}
    yield "/v1/completions", "prompts of token ids", lambda: {"prompt": [[12345] * 1000] * 1024}
    yield "/v1/completions", "prompts", lambda: {"prompt": [SENTENCE * 200] * 1024}
    yield "/v1/completions", "too many prompts", lambda: {"prompt": _most(["abc"])}
    yield "/v1/completions", "options for each choice", lambda: {
        "prompt": ["a"] * 1024, "logit_bias": bias, "stop": stops, "cache_salt": "a" * (ROOM // 2)
    }  # fmt: skip
    yield "/v1/completions", "stop strings that begin to match", lambda: {"prompt": "a", "n": 32, "stop": stops} | the
    yield "/detokenize", "token ids", lambda: {"tokens": [12345] * 2**18}
    yield "/detokenize", "too many token ids", lambda: {"tokens": _most([12345])}
    yield "/v1/embeddings", "long texts", lambda: {"input": [SENTENCE * 140] * 2048, "truncate": True}
    yield "/v1/embeddings", "too many texts", lambda: {"input": _most(["abc"])}
    yield "/v1/embeddings", "token ids", lambda: {"input": _most([12345]), "own_token_ids": True, "truncate": True}
    yield "/v1/rerank", "a long query", lambda: {"query": SENTENCE * 9000, "documents": ["a"] * 2048, "truncate": True}
    yield "/v1/rerank", "too many documents", lambda: {"query": "a", "documents": _most([{"text": "a"}])}
    yield "/embedding", "many different tokens", lambda: {"prompt": " ".join(map(str, range(20_000)))}


def _replies() -> Iterator[Case]:
    source = random.Random(0)
    echo = {"echo": True, "logprobs": 20, "n": 128, "prompt": [source.randrange(100, 40_000) for _ in range(1500)]}
    chat = {"messages": [QUESTION], "logprobs": True, "top_logprobs": 20, "n": 128, "ignore_eos": True}
    yield "/v1/completions", "echoed logprobs", lambda: echo
    yield "/v1/completions", "echoed logprobs, streamed", lambda: echo | {"stream": True}
    yield "/v1/completions", "many choices", lambda: {"prompt": ["a"] * 8, "n": 128, "max_tokens": 100}
    yield OPENAI_CHATS[0], "logprobs", lambda: chat | {"max_tokens": 400}
    yield "/generate", "a long prompt, repeated", lambda: {"prompt": " " * 2**18, "n": 128, "stream": True}
    yield "/v1/embeddings", "many vectors", lambda: {"input": ["a"] * 2048}
    yield "/api/embed", "many vectors", lambda: {"input": ["a"] * 2048, "model": "embedder"}


def _most(items: list[Any]) -> list[Any]:
    """The items, as often as the limit on values allows."""
    values = count_values(msgspec.json.encode(items)) - HEAVY
    return items * ((MAX_VALUES - 200) // values)


def _keys(value: Any) -> Body:
    values = count_values(msgspec.json.encode(value)) + HEAVY
    return {f"k{number}": value for number in range((MAX_VALUES - 200) // values)}
