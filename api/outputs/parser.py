"""The tool-call and reasoning parser: splits an answer that arrives in pieces into reasoning, text and tool calls.

Tool calls were held to the grammar of the same AnswerFormat, so the parser never has to repair one.
"""

import secrets
from collections.abc import Callable

from msgspec import Struct

from heddle.api.engine.types import CallPiece
from heddle.api.inputs.template_probe import END_THINK, THINK
from heddle.api.outputs.answer_format import AnswerFormat
from heddle.api.outputs.stops import start_of_partial

State = Callable[[], "State | None"]


class Parsed(Struct):
    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = []


class AnswerParser:
    """Each state takes what it can of the buffered text, and returns the next state, or None to wait for more."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.calls = 0  # that have begun
        self.in_call = False
        self.in_reasoning = answer_format.reasoning == "begun"
        self._format = answer_format
        self._buffer = ""
        self._at_end = False
        self._parsed = Parsed()
        first_states = {"none": self._answer, "possible": self._opening, "begun": self._newlines}
        self._state: State = first_states[answer_format.reasoning]
        # The tool's name for each text that can come before the next call's arguments.
        self._heads = dict(zip(answer_format.first_heads, (tool.name for tool in answer_format.tools), strict=True))
        self._call_id = self._call_name = ""
        self._json = _JsonScanner()

    def add(self, text: str, last: bool = False) -> Parsed:
        self._buffer += text
        self._at_end = last
        self._parsed = Parsed()
        while state := self._state():
            self._state = state
        return self._parsed

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """The text before the marker, less the whitespace that leads up to it, and whether the marker is next."""
        end = self._buffer.find(marker)
        if end >= 0:
            return self._take(end).rstrip(), True
        if self._at_end:
            return self._take(len(self._buffer)), False
        certain = self._buffer[: start_of_partial(self._buffer, marker)].rstrip()
        return self._take(len(certain)), False

    def _opening(self) -> State | None:
        if self._buffer.startswith(THINK):
            self._take(len(THINK))
            self.in_reasoning = True
            return self._newlines
        may_become_marker = THINK.startswith(self._buffer) and not self._at_end
        return None if may_become_marker else self._answer

    def _newlines(self) -> State | None:
        """Drops those that follow a reasoning marker."""
        self._buffer = self._buffer.lstrip("\n")
        if not self._buffer:
            return None
        return self._reasoning if self.in_reasoning else self._answer

    def _reasoning(self) -> State | None:
        self._parsed.reasoning, ended = self._take_until(END_THINK)
        if not ended:
            return None
        self._take(len(END_THINK))
        self.in_reasoning = False
        return self._newlines

    def _answer(self) -> State | None:
        """Beside a shape, whose strings may hold anything, calls can only come first."""
        tool_format = self._format.tool_format
        if tool_format and tool_format.start and self._heads and not self._format.shape:
            return self._text_before_calls
        stripped = self._buffer.lstrip("\n")
        if any(stripped.startswith(head) for head in self._heads):
            self._buffer = stripped
            return self._head
        may_become_call = any(head.startswith(stripped) for head in self._heads)
        if may_become_call and (self._format.call_required or not self._at_end):
            return None
        return self._text

    def _text(self) -> None:
        self._parsed.text += self._take(len(self._buffer))

    def _text_before_calls(self) -> State | None:
        assert self._format.tool_format
        self._parsed.text, ended = self._take_until(self._format.tool_format.start)
        return self._head if ended else None

    def _head(self) -> State | None:
        head = next((head for head in self._heads if self._buffer.startswith(head)), None)
        if not head:
            return None
        self._take(len(head))
        self._call_id = f"call_{secrets.token_hex(12)}"
        self._call_name = self._heads[head]
        self.in_call = True
        self.calls += 1
        if self.calls == 1:
            self._heads = self._later_heads()
        return self._arguments

    def _later_heads(self) -> dict[str, str]:
        tool_format = self._format.tool_format
        assert tool_format
        separator = tool_format.tail + (tool_format.between or "")
        return {separator + tool_format.head_of(tool.name): tool.name for tool in self._format.tools}

    def _arguments(self) -> State | None:
        end = self._json.find_end(self._buffer)
        self.in_call = end is None
        if arguments := self._take(end or len(self._buffer)):
            piece = CallPiece(self.calls - 1, self._call_id, self._call_name, arguments, complete=not self.in_call)
            self._parsed.calls.append(piece)
        return None if self.in_call else self._head


class _JsonScanner:
    """Follows a JSON object through its pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, piece: str) -> int | None:
        """The place after the object's last brace, if that is in this piece."""
        for end, letter in enumerate(piece, 1):
            if self._escaped:
                self._escaped = False
            elif letter == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = letter == "\\"
            elif letter == "{":
                self._depth += 1
            elif letter == "}":
                self._depth -= 1
                if not self._depth:
                    return end
        return None
