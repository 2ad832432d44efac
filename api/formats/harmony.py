"""Harmony, the format of gpt-oss: an answer is a row of messages, and each one's header names its channel.

`analysis` holds reasoning, `final` the text, and `commentary` a call or a few words before one. A call ends the answer.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from heddle.api.engine.types import Chat, Message, Tool
from heddle.api.formats.arguments import start_of_partial, to_json
from heddle.api.inputs.reasoning import HARMONY, ReasoningState
from heddle.api.inputs.turns import with_reasoning
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.outputs.parser import AnswerParser, State
from heddle.api.structured.patterns import literal
from heddle.core.tokenization.markup import MarkedText, Piece

EFFORTS = "low", "medium", "high"
MARKERS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"

_NEXT = "<|start|>assistant"  # the prompt ends with this
_BODY = "<|message|>"
_END = HARMONY.end
_FINAL = f"<|channel|>final{_BODY}"
_JSON_FINALS = f"<|channel|>final <|constrain|>json{_BODY}", f"<|channel|>final json{_BODY}"
_COMMENTARY = f"<|channel|>commentary{_BODY}"
_HEADER_STARTS = *MARKERS, "to="
_MAX_HEADER = 1024  # characters. Anything longer is text

TO_ANSWER = _END + _NEXT + _FINAL  # from the reasoning


def reasoning_after(prompt_end: str) -> ReasoningState:
    """It is "none" within a message of text, such as a prefill."""
    if prompt_end.rstrip().endswith(HARMONY.start):
        return "begun"
    return "possible" if prompt_end.rstrip().endswith((_NEXT, _END)) else "none"


def for_template(chat: Chat) -> Chat:
    return replace(chat, messages=list(map(_with_preamble, chat.messages)), tools=list(map(_listable, chat.tools)))


def _with_preamble(message: Message) -> Message:
    """The template refuses reasoning and text together before a call. They become the two messages that they were."""
    if not (message.tool_calls and message.reasoning and message.text):
        return message
    pieces = [Piece(message.reasoning), Piece(_END + _NEXT + _COMMENTARY, is_markup=True), Piece(message.text)]
    return with_reasoning(Message("assistant", "", message.name, tool_calls=message.tool_calls), MarkedText(pieces))


def _listable(tool: Tool) -> Tool:
    """The template takes the default of an `enum` or a `oneOf` to be a string, and fails on any other."""

    def mended(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": to_json(schema["default"])}
        return schema

    if not tool.parameters or not isinstance(properties := tool.parameters.get("properties"), dict):
        return tool
    return replace(tool, parameters=tool.parameters | {"properties": {k: mended(v) for k, v in properties.items()}})


def answer_rules(answer_format: AnswerFormat) -> Iterator[str]:
    """They use the rules `shaped` and `arguments_N`. A header is one lexeme, since all of them begin alike."""
    end, following = literal(_END), literal(_NEXT)
    yield f"SAID: ANY & ~(ANY ({' | '.join(map(literal, MARKERS))}) ANY)"
    yield f"closed[lazy]: SAID {end}"
    answers = ["call"] if answer_format.tools else []
    if answer_format.call_required:
        prefilled = f"closed {following} answer"
    elif answer_format.shape:
        prefilled = "shaped"
        finals = [_FINAL, *_JSON_FINALS] if answer_format.is_json else [_FINAL]
        answers.append(f"({' | '.join(map(literal, finals))}) shaped")
    else:
        prefilled = f"SAID? | closed ({following} answer)?"
        answers.append(f"({' | '.join(map(literal, [_FINAL, *_JSON_FINALS, _COMMENTARY]))}) ({prefilled})")
    thought = f"{literal(HARMONY.start)} closed {following} answer"
    if answer_format.thinking_tokens is None:  # more reasoning would get past a budget
        answers.append(thought)
    yield f"answer: {' | '.join(answers)}"
    starts = {
        "none": prefilled,
        "begun": f"closed {following} answer",
        "possible": f"{following}? ({thought} | answer)",
    }
    yield f"start: {starts[answer_format.reasoning]}"
    if answer_format.tool_format and answer_format.tools:
        yield from _call_rules(answer_format.tool_format.heads, answer_format.tools)


def _call_rules(heads: list[str], tools: list[Tool]) -> Iterator[str]:
    suffixes = defaultdict(list)
    for head in heads:
        prefix, suffix = head.split("NAME")
        suffixes[prefix].append(suffix)
    for number, each in enumerate(suffixes.values()):
        yield f"AFTER_NAME_{number}: {' | '.join(map(literal, each))}"
    for number, tool in enumerate(tools):
        spellings = (f"{literal(prefix + tool.name)} AFTER_NAME_{index}" for index, prefix in enumerate(suffixes))
        yield f"HEAD_{number}: {' | '.join(spellings)}"
    yield f"call: {' | '.join(f'HEAD_{number} arguments_{number}' for number in range(len(tools)))}"


class HarmonyParser(AnswerParser):
    """It also reads answers that no grammar has held, in which a header may be anything or missing."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        super().__init__(answer_format)
        first_states = {"none": self._said(), "possible": self._header, "begun": self._body}
        self._state = first_states[answer_format.reasoning]
        self._written: set[bool] = set()  # whether there has been reasoning, and whether there has been text
        self._separator = ""  # between two messages of a kind

    @functools.cached_property
    def _names(self) -> set[str]:
        return {tool.name for tool in self._format.tools}

    def _said(self) -> State:
        """A format's text may hold any marker, and nothing follows it."""
        return self._text if self._format.shape and not self._format.call_required else self._body

    def _header(self) -> State | None:
        start = self._buffer.lstrip()
        end = self._buffer.find(_BODY, 0, _MAX_HEADER)
        is_header = any(start.startswith(each) or each.startswith(start) for each in _HEADER_STARTS)
        if not is_header or (end < 0 and len(self._buffer) >= _MAX_HEADER):
            return self._body
        if end < 0:
            return None
        header = self._take(end + len(_BODY)).removeprefix(_NEXT)
        if name := self._called(header):
            return self._begin_call(name)
        # A message to a tool that was never offered, such as the model's browser, is a part of its thoughts.
        self.in_reasoning = "<|channel|>analysis" in header or "to=" in header.replace("to=user", "")
        self._separator = "\n\n" if self.in_reasoning in self._written else ""
        return self._body if self.in_reasoning else self._said()

    def _called(self, header: str) -> str | None:
        for head in self._format.tool_format.heads if self._format.tool_format else ():
            prefix, suffix = head.split("NAME")
            name = header[len(prefix) : -len(suffix)]
            if name in self._names and header == prefix + name + suffix:
                return name
        return None

    def _body(self) -> State | None:
        end = self._buffer.find(_END)
        certain = len(self._buffer) if self._at_end else start_of_partial(self._buffer, _END)
        if text := self._take(certain if end < 0 else end):
            text, self._separator = self._separator + text, ""
            self._written.add(self.in_reasoning)
            if self.in_reasoning:
                self._parsed.reasoning += text
            else:
                self._parsed.text += text
        if end < 0:
            return None
        self._take(len(_END))
        self.in_reasoning = False
        return self._header

    def _after_call(self) -> None:
        """Nothing but the end token follows."""
