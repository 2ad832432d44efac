"""Tool calls in OpenAI's format: those in a reply, and those in the history that a request sends back."""

import json
import re
from typing import Any, Literal

from msgspec import Struct

from heddle.api.plugin import ApiError, CallPiece, Delta, ToolCall, to_json

# As much of a custom tool's input as ends on a whole escape.
_INPUT_START = re.compile(r'"input"\s*:\s*("(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)')


class Invocation(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class CustomInvocation(Struct):
    name: str
    input: str


# A tool call in a reply, or a piece of one in a stream.
class ReplyCall(Struct, omit_defaults=True):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: Invocation | None = None
    custom: CustomInvocation | None = None
    index: int | None = None  # only in a stream


class CallWriter:
    """Turns the call pieces in one reply's deltas into its tool calls."""

    def __init__(self, custom_names: set[str]) -> None:
        self._custom_names = custom_names
        self._announced: set[str] = set()  # ids of calls
        self._held: dict[int, list[CallPiece]] = {}  # by choice, the pieces of an unfinished custom call

    def whole(self, delta: Delta) -> list[ReplyCall]:
        return [
            _custom_call([piece]) if piece.name in self._custom_names else _function_call(piece)
            for piece in delta.calls
        ]

    def streamed(self, delta: Delta) -> list[ReplyCall]:
        """A custom tool's input comes in one piece, since the model writes it as JSON."""
        calls = []
        for piece in delta.calls:
            if piece.name not in self._custom_names:
                calls.append(self._function_piece(piece))
                continue
            self._held.setdefault(delta.index, []).append(piece)
            if piece.complete:
                calls.append(_custom_call(self._held.pop(delta.index), piece.index))
        if delta.finish and (cut_off := self._held.pop(delta.index, None)):
            calls.append(_custom_call(cut_off, cut_off[0].index))
        return calls

    def _function_piece(self, piece: CallPiece) -> ReplyCall:
        """Clients concatenate every field of a call's pieces, so only the first has the id and the name."""
        if piece.id in self._announced:
            return ReplyCall(function=Invocation(piece.arguments), index=piece.index)
        self._announced.add(piece.id)
        return _function_call(piece, piece.index)


def _function_call(piece: CallPiece, index: int | None = None) -> ReplyCall:
    return ReplyCall(piece.id, "function", Invocation(piece.arguments, piece.name), index=index)


def _custom_call(pieces: list[CallPiece], index: int | None = None) -> ReplyCall:
    last = pieces[-1]
    arguments = "".join(piece.arguments for piece in pieces)
    if last.complete:
        text = json.loads(arguments)["input"]
    else:
        start = _INPUT_START.search(arguments)
        text = json.loads(start[1] + '"') if start else ""
    whole_characters = text.encode(errors="ignore").decode()  # a cut may part the two escapes of a surrogate pair
    return ReplyCall(last.id, "custom", custom=CustomInvocation(last.name, whole_characters), index=index)


class EarlierInvocation(Struct, frozen=True):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None  # a function's
    input: str | None = None  # a custom tool's


# A tool call in the history that a request sends.
class EarlierCall(Struct, frozen=True):
    function: EarlierInvocation | None = None
    custom: EarlierInvocation | None = None
    id: str | None = None

    def call(self, place: str) -> ToolCall:
        """`place` is that of its message."""
        arguments: str | dict[str, Any]
        if self.custom and self.custom.name:
            name, arguments = self.custom.name, {"input": self.custom.input or ""}
        elif self.function and self.function.name is not None:  # a broken stream may have left it empty
            name, arguments = self.function.name, self.function.arguments or ""
        else:
            field = f"{place}.tool_calls"
            raise ApiError(f"Invalid {field}: a call needs function.name or custom.name.", param=field)
        return ToolCall(self.id or "", name, arguments if isinstance(arguments, str) else to_json(arguments).decode())
