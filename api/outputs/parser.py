"""The tool-call and reasoning parser: splits an answer that arrives in pieces into reasoning, text and tool calls.

Tool calls were held to the grammar of the same AnswerFormat, so the parser never has to repair one.
"""

import secrets
from collections.abc import Callable

from msgspec import Struct

from heddle.api.engine.types import CallPiece
from heddle.api.formats.arguments import ArgumentReader, ArgumentTypes, start_of_partial
from heddle.api.formats.call_syntax import BLANKS, HeadReader
from heddle.api.outputs.answer_format import AnswerFormat

State = Callable[[], "State | None"]

_SHORT_BUFFER = 512  # characters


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
        self._unread: list[str] = []  # follows the buffer
        self._unread_length = 0
        self._at_end = False
        self._parsed = Parsed()
        self._only_text: State = self._before_json if answer_format.is_json else self._text
        self._answer: State = self._text_or_calls if answer_format.tools else self._only_text
        first_states = {"none": self._answer, "possible": self._opening, "begun": self._newlines}
        self._state: State = first_states[answer_format.reasoning]
        self._start = answer_format.tool_format.start if answer_format.tool_format else ""
        self._heads = HeadReader(answer_format.tool_format, answer_format.tools) if answer_format.tool_format else None
        self._call_id = self._call_name = ""
        self._reader: ArgumentReader | None = None  # of the open call

    def add(self, text: str, last: bool = False) -> Parsed:
        self._parsed = Parsed()
        self._unread.append(text)
        self._unread_length += len(text)
        # A state reads all that it has held back again, such as a run of whitespace or of digits. Once that is long,
        # it has to grow by a share first, which keeps the time linear.
        if not last and len(self._buffer) > _SHORT_BUFFER and self._unread_length < len(self._buffer) // 8:
            return self._parsed
        self._buffer += "".join(self._unread)
        self._unread.clear()
        self._unread_length = 0
        self._at_end = last
        while state := self._state():
            self._state = state
        return self._parsed

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _take_until(self, *markers: str) -> tuple[str, bool]:
        """The text before any marker, less the whitespace that leads up to it, and whether a marker is next."""
        if places := [place for marker in markers if (place := self._buffer.find(marker)) >= 0]:
            return self._take(min(places)).rstrip(), True
        if self._at_end:
            return self._take(len(self._buffer)), False
        certain = self._buffer[: start_of_partial(self._buffer, *markers)].rstrip()
        return self._take(len(certain)), False

    def _opening(self) -> State | None:
        marker = self._format.reasoning_format.start
        stripped = self._buffer.lstrip(BLANKS)
        if stripped.startswith(marker):
            self._buffer = stripped.removeprefix(marker)
            self.in_reasoning = True
            return self._newlines
        may_become_marker = marker.startswith(stripped) and not self._at_end
        return None if may_become_marker else self._answer

    def _newlines(self) -> State | None:
        """Drops those that follow a reasoning marker."""
        self._buffer = self._buffer.lstrip("\n")
        if not self._buffer:
            return None
        return self._reasoning if self.in_reasoning else self._answer

    def _reasoning(self) -> State | None:
        marker = self._format.reasoning_format.end
        self._parsed.reasoning, ended = self._take_until(marker, self._format.reasoning_exit or marker)
        if not ended:
            return None
        self.in_reasoning = False
        if not self._buffer.startswith(marker):
            return self._head
        self._take(len(marker))
        return self._newlines

    def _text_or_calls(self) -> State | None:
        assert self._heads
        if self._format.call_required or self._heads.read(self._buffer, is_first=True):
            return self._head
        if self._heads.may_become_first(self._buffer):
            if not self._at_end:
                return None
            if self._start and self._buffer.lstrip(BLANKS).startswith(self._start):
                return self._head  # it was cut off
        # Beside a shape, whose strings may hold anything, calls can only come first.
        return self._text_before_calls if self._start and not self._format.shape else self._only_text

    def _before_json(self) -> State | None:
        self._buffer = self._buffer.lstrip(BLANKS)
        return self._text if self._buffer else None

    def _text(self) -> None:
        self._parsed.text += self._take(len(self._buffer))

    def _text_before_calls(self) -> State | None:
        self._parsed.text, ended = self._take_until(self._start)
        return self._head if ended else None

    def _head(self) -> State | None:
        assert self._heads
        head = self._heads.read(self._buffer, is_first=not self.calls)
        if not head:
            return None
        self._take(head.length)
        return self._begin_call(head.name)

    def _begin_call(self, name: str) -> State:
        assert self._format.tool_format
        self._call_id = f"call_{secrets.token_hex(12)}"
        self._call_name = name
        self._reader = self._format.tool_format.arguments.reader(self._format.argument_types.get(name, ArgumentTypes()))
        self.in_call = True
        self.calls += 1
        return self._arguments

    def _arguments(self) -> State | None:
        assert self._reader
        arguments, self._buffer = self._reader.read(self._buffer)
        self.in_call = not self._reader.is_done
        if arguments:
            piece = CallPiece(self.calls - 1, self._call_id, self._call_name, arguments, complete=not self.in_call)
            self._parsed.calls.append(piece)
        return None if self.in_call else self._after_call

    def _after_call(self) -> State | None:
        return self._head
