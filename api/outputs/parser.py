"""Parts an answer that arrives in pieces into reasoning, text and tool calls.

Calls were held to the grammar of the same layout, so the reader never has to mend one.
"""

import secrets
from collections.abc import Callable

from msgspec import Struct

from heddle.api.engine.types import CallPiece, Shape, Tool
from heddle.api.inputs.template_probe import END_THINK, THINK, Thought
from heddle.api.inputs.tools import ToolFormat
from heddle.api.outputs.stops import start_of_partial


class Layout(Struct, frozen=True, kw_only=True):
    """What an answer may consist of."""

    thought: Thought = "none"
    shape: Shape | None = None
    form: ToolFormat | None = None  # if the prompt shows any tools
    tools: list[Tool] = []  # those that may be called
    required: bool = False
    parallel: bool = True
    spelled: frozenset[int] = frozenset()  # control tokens that are read as their text

    @property
    def constrained(self) -> bool:
        return bool(self.shape or self.form)

    @property
    def field(self) -> str:
        """The request's field to blame for a grammar."""
        return self.shape.field if self.shape else "tools"

    @property
    def first_heads(self) -> list[str]:
        """For each tool, all that comes before its arguments in an answer's first call."""
        form = self.form
        return [form.start + form.opening + form.head_of(tool.name) for tool in self.tools] if form else []


class Reading(Struct):
    reasoning: str = ""
    text: str = ""
    calls: list[CallPiece] = []


class Reader:
    """Each state takes what it can of the unread text, and returns the next state, or None to wait for more."""

    def __init__(self, layout: Layout) -> None:
        self.calls, self.in_call, self.thinking = 0, False, layout.thought == "begun"
        self._layout, self._unread, self._out = layout, "", Reading()
        self._heads = dict(zip(layout.first_heads, (tool.name for tool in layout.tools), strict=True))
        self._state: State = {"none": self._answer, "possible": self._opening, "begun": self._gap}[layout.thought]
        self._id = self._name = ""
        self._depth, self._in_string, self._escaped, self._last = 0, False, False, False

    def add(self, text: str, last: bool = False) -> Reading:
        self._unread, self._last, self._out = self._unread + text, last, Reading()
        while state := self._state():
            self._state = state
        return self._out

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def _may_become(self, text: str) -> bool:
        return not self._last and text.startswith(self._unread)

    def _until(self, marker: str) -> tuple[str, bool]:
        """The text before the marker, less the whitespace that leads up to it, and whether the marker is next."""
        found = (end := self._unread.find(marker)) >= 0
        if found:
            return self._take(end).rstrip(), True
        if self._last:
            return self._take(len(self._unread)), False
        return self._take(len(self._unread[: start_of_partial(self._unread, marker)].rstrip())), False

    def _opening(self) -> "State | None":
        if self._unread.startswith(THINK):
            self._take(len(THINK))
            self.thinking = True
            return self._gap
        return None if self._may_become(THINK) else self._answer

    def _gap(self) -> "State | None":
        self._unread = self._unread.lstrip("\n")
        return None if not self._unread else self._reasoning if self.thinking else self._answer

    def _reasoning(self) -> "State | None":
        self._out.reasoning, ended = self._until(END_THINK)
        if not ended:
            return None
        self._take(len(END_THINK))
        self.thinking = False
        return self._gap

    def _answer(self) -> "State | None":
        """Beside a shape, whose strings may hold anything, calls can only come first."""
        form = self._layout.form
        if form and form.start and self._heads and not self._layout.shape:
            return self._text_before_calls
        bare = self._unread.lstrip("\n")
        if any(bare.startswith(head) for head in self._heads):
            self._unread = bare
            return self._head
        if any(head.startswith(bare) for head in self._heads) and (self._layout.required or not self._last):
            return None
        return self._text

    def _text(self) -> None:
        self._out.text += self._take(len(self._unread))

    def _text_before_calls(self) -> "State | None":
        assert self._layout.form
        self._out.text, ended = self._until(self._layout.form.start)
        return self._head if ended else None

    def _head(self) -> "State | None":
        if not (head := next((head for head in self._heads if self._unread.startswith(head)), None)):
            return None
        self._take(len(head))
        self._id, self._name, self.in_call = f"call_{secrets.token_hex(12)}", self._heads[head], True
        if not self.calls and (form := self._layout.form):
            channel = form.tail + (form.between or "")
            self._heads = {channel + form.head_of(tool.name): tool.name for tool in self._layout.tools}
        self.calls += 1
        return self._arguments

    def _arguments(self) -> "State | None":
        count = 0
        for letter in self._unread:
            count += 1
            if self._in_string:
                self._in_string, self._escaped = self._escaped or letter != '"', letter == "\\" and not self._escaped
            else:
                self._in_string = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if letter == "}" and not self._depth:
                    self.in_call = False
                    break
        if count:
            self._out.calls.append(CallPiece(self.calls - 1, self._id, self._name, self._take(count), not self.in_call))
        return None if self.in_call else self._head


State = Callable[[], "State | None"]
