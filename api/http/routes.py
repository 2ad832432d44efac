"""How a plugin describes a route and a streamed reply."""

import re
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, get_type_hints

import msgspec
from msgspec import Struct

from heddle.api.errors import ApiError, openai_shape
from heddle.api.http.call import Call

# JSON allows these raw, but some clients split lines at them.
_LINE_BREAKS = {letter.encode(): f"\\u{ord(letter):04x}".encode() for letter in "\x85\u2028\u2029"}


def to_json(value: Any) -> bytes:
    data = msgspec.json.encode(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


EVENTS = "text/event-stream"


class Stream(Struct, frozen=True):
    """A reply sent in pieces: each item as JSON (bytes as they are) between `before` and `after`.

    The defaults make server-sent events. If `items` raises, the error in the route's shape is the last item.
    """

    items: AsyncIterable[Any]
    content_type: str = EVENTS
    before: bytes = b"data: "
    after: bytes = b"\n\n"
    keep_alive: bytes = b": keep-alive\n\n"  # sent while there is nothing else to send
    named: bool = False  # each event is named by its item's key "type". An error is named "error"

    def frame(self, item: Any) -> bytes:
        name = f"event: {item['type'] if isinstance(item, dict) else 'error'}\n".encode() if self.named else b""
        return name + self.before + (item if isinstance(item, bytes) else to_json(item)) + self.after


class Route(Struct, frozen=True):
    """The handler returns a Stream, an aiohttp response, or anything that msgspec can write as JSON."""

    method: str
    path: str  # in aiohttp's syntax
    handler: Callable[[Call[Any]], Awaitable[Any]]
    request: Any = None  # the type of the JSON body
    reply: Any = Any  # the type of the JSON answer
    errors: Callable[[ApiError], Any] = openai_shape  # makes an error's body, and is annotated with its type
    streams: str | None = None  # the content type of the Stream that it may answer with
    invalid_status: int = 400  # for a body that does not fit `request`
    public: bool = False  # open to callers without a key
    sends: str | None = None  # the content type of an answer that is not JSON
    polled: bool = False  # asked so often that only its refusals are logged

    @property
    def template(self) -> str:
        """The path without its variables' patterns."""
        return re.sub(r"{(\w+):(?:[^{}]|{[^{}]*})*}", r"{\1}", self.path)

    @property
    def error_type(self) -> Any:
        return get_type_hints(self.errors).get("return", Any)
