"""How each dialect's content reaches the prompt: its parts, its empty pieces, and its messages in a row."""

import time

import msgspec
import pytest

from heddle.api.plugin import ApiError
from heddle.plugins.anthropic.request import MessagesRequest
from heddle.plugins.openai.chat import ChatRequest, chat_of
from heddle.plugins.responses.request import ResponsesRequest

CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def message(role, content):
    return {"role": role, "content": content}


def from_openai(messages):
    return chat_of(msgspec.convert({"messages": messages}, ChatRequest)).messages


def from_anthropic(messages, **fields):
    return msgspec.convert({"messages": messages, **fields}, MessagesRequest).chat().messages


def from_responses(items, **fields):
    return msgspec.convert({"input": items, **fields}, ResponsesRequest).job().prompts[0].messages


def texts(messages):
    return [(each.role, each.text) for each in messages]


@pytest.mark.parametrize("translate", [from_openai, from_anthropic, from_responses])
@pytest.mark.parametrize(
    ("content", "text"), [(parts("a", "b"), "a\nb"), (parts("", "a", ""), "\na\n"), (parts(""), ""), ([], "")]
)
def test_each_text_part_is_a_line(translate, content, text):
    assert texts(translate([message("user", content)])) == [("user", text)]


@pytest.mark.parametrize("translate", [from_openai, from_anthropic, from_responses])
@pytest.mark.parametrize("part", [{"type": "image"}, {"type": "text"}])
def test_a_part_without_text_is_refused_by_its_place(translate, part):
    with pytest.raises(ApiError, match=rf"\[1\]\.content(\[1\])?: .*'{part['type']}'"):
        translate([message("user", "a"), message("user", [*parts("b"), part])])


def test_anthropic_merges_a_users_messages_and_keeps_a_line_for_an_empty_one():
    messages = [message("user", content) for content in ("a", [], parts("b", "c"), "")]
    assert texts(from_anthropic(messages)) == [("user", "a\n\nb\nc\n")]


def test_anthropics_system_blocks_are_paragraphs():
    system = parts("x-anthropic-billing-header: 1", "a", "", "b")
    assert texts(from_anthropic([message("user", "c")], system=system)) == [("system", "a\n\nb"), ("user", "c")]


@pytest.mark.parametrize(("content", "text"), [(parts("a", "b"), "Error: a\nb"), ([], "Error: "), (None, "Error: ")])
def test_anthropics_failed_tool_result_says_so(content, text):
    result = {"type": "tool_result", "content": content, "is_error": True}
    assert texts(from_anthropic([message("user", [result])])) == [("tool", text)]


@pytest.mark.parametrize("content", ["", [], parts("")])
def test_anthropic_does_not_continue_an_empty_answer(content):
    assert texts(from_anthropic([message("user", "a"), message("assistant", content)])) == [("user", "a")]


def test_responses_merges_an_assistants_items_into_one_turn():
    reasoning = {"type": "reasoning", "summary": parts("x", "y")}
    items = [
        reasoning,
        message("assistant", parts("a", "b")),
        CALL,
        message("assistant", ""),
        message("assistant", "c"),
    ]
    [turn] = from_responses(items)
    assert (turn.text, turn.reasoning, len(turn.tool_calls)) == ("a\nb\n\nc", "x\ny", 1)


@pytest.mark.parametrize(("translate", "item"), [(from_anthropic, message("user", "a" * 500)), (from_responses, CALL)])
def test_merging_takes_time_in_proportion_to_the_messages(translate, item):
    def seconds(count):
        began = time.thread_time()
        assert len(translate([item] * count)) == 1
        return time.thread_time() - began

    few = min(seconds(2_000) for _ in range(3))
    many = min(seconds(40_000) for _ in range(3))
    assert many < 100 * few  # linear time gives 20, and quadratic time 400
