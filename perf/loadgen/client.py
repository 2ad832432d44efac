"""Sends one request to a server, in any dialect, and times it."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from heddle.perf.loadgen.dialects import DIALECTS, Json, Reply, openai_messages
from heddle.perf.loadgen.workloads import Prompt, Request

HINTS = {401: "give its key with --api-key", 404: "check the URL, --model and --dialect"}
DONE = b"[DONE]"  # the last event of OpenAI's streams

_decode = msgspec.json.Decoder(Json).decode


class Failure(Exception):
    """A request that gave no measurement. Failures are counted by their cause."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Server(Struct, frozen=True):
    name: str
    url: str  # without a route
    dialect: str = "completions"
    stream: bool = True
    model: str | None = None
    api_key: str | None = None
    extra: Json = {}  # fields to merge into each request
    timeout: float = 600
    pid: int | None = None  # the process to pause while another server is measured


class Timing(Struct, frozen=True):
    """One finished request. Times are those of `time.perf_counter`."""

    due: float  # when it should have been sent
    arrivals: list[float]  # when each chunk of the first choice came; empty when not streamed
    ended: float
    prompt: Prompt
    answers: list[str]  # the text of each choice
    prompt_tokens: int | None  # a count is None if it is unknown
    new_tokens: int | None
    cached_tokens: int | None = None
    is_all_text: bool = True  # `answers` lack no reasoning and no tool call


class Client:
    """Talks to one server. It is an async context manager, with connections of its own."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.dialect = DIALECTS[server.dialect]

    async def __aenter__(self) -> "Client":
        headers = {"Content-Type": "application/json", **self.dialect.headers}
        if key := self.server.api_key:
            headers["Authorization"] = f"Bearer {key}"
            if self.dialect.key_header:
                headers[self.dialect.key_header] = key
        timeout = aiohttp.ClientTimeout(self.server.timeout)
        self._session = aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._session.close()

    async def find_model(self) -> str | None:
        """The first model that the server lists. Some small servers list none, and need no name."""
        match await self._ask("GET", "/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return None

    def body(self, request: Request) -> Json:
        own = {"model": self.server.model} | self.dialect.body(request, self.server.stream)
        return _merged(own, self.server.extra)

    async def complete(self, request: Request, due: float | None = None) -> Timing:
        """Times count from `due`, a time of `perf_counter`, or else from now."""
        url = self.server.url + self.dialect.route
        body = msgspec.json.encode(self.body(request))
        reply = Reply()
        arrivals: list[float] = []
        due = due or time.perf_counter()
        if self.dialect.echoes:
            reply.texts[0] = str(request.prompt)
        with self._failures():
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                async for arrived, data in self._events(response):
                    self._read(data, reply)
                    if self.server.stream and reply.chunks > len(arrivals):
                        arrivals.append(arrived)
        ended = time.perf_counter()
        if reply.aborted:
            raise Failure("error event", f"{url} aborted an answer")
        if not (reply.finished if self.server.stream else reply.texts or reply.prompt_tokens):
            raise Failure("bad reply", f"{url} ended its reply without a whole answer")
        if self.server.stream and not arrivals and 1 in (request.max_tokens, reply.new_tokens):
            arrivals = [ended]  # the only token has no text
        echo = len(request.prompt) if self.dialect.echoes else 0
        return Timing(
            due,
            arrivals,
            ended,
            request.prompt,
            answers=[text[echo:] for _, text in sorted(reply.texts.items())] or [""],
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
            cached_tokens=reply.cached_tokens,
            is_all_text=reply.is_all_text,
        )

    async def counted(self, timing: Timing) -> Timing:
        """The server's `/tokenize`, if it has one, gives the counts that the reply lacked."""
        if timing.prompt_tokens is None:
            prompt = timing.prompt
            asked: Json = {"messages": openai_messages(prompt)} if self.dialect.is_chat else {"prompt": prompt}
            timing = replace(timing, prompt_tokens=await self._count(**asked))
        if timing.new_tokens is None and timing.is_all_text:
            counts = [await self._count(prompt=answer, add_special_tokens=False) for answer in timing.answers]
            timing = replace(timing, new_tokens=total(counts))
        return timing

    async def _count(self, **fields: Any) -> int | None:
        match await self._ask("POST", "/tokenize", {"model": self.server.model, **fields}):
            case {"count": int(count)}:
                return count
        return None

    async def _ask(self, method: str, route: str, body: Json | None = None) -> Json | None:
        """Calls a route that a server need not have. Returns None if the reply is no JSON object."""
        with self._failures(), suppress(msgspec.DecodeError):
            data = body and msgspec.json.encode(body)
            async with self._session.request(method, self.server.url + route, data=data) as response:
                return _decode(await response.read())
        return None

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[tuple[float, bytes]]:
        """The JSON texts of a reply, each with the time at which it came.

        They are all of the reply, or server-sent events, or objects that a newline or a NUL ends.
        """
        status = response.status
        if status >= 300:
            text = (await response.read())[:300].decode(errors="replace")
            hint = f": {HINTS[status]}" if status in HINTS else ""
            raise Failure(f"HTTP {status}", f"{response.url} answered {status}, {text!r}{hint}")
        if not self.server.stream or response.content_type == "text/html":
            whole = await response.read()
            yield time.perf_counter(), whole
            return
        if response.content_type == "application/json":
            raise Failure("bad reply", f"{response.url} does not stream: add --no-stream")
        rest = b""
        while (chunk := await response.content.readany()) or rest:
            arrived = time.perf_counter()
            unread = rest + (chunk or b"\n")  # the stream's end also ends its last line
            *lines, rest = unread.replace(b"\0", b"\n").split(b"\n")
            for line in lines:
                data = line.removeprefix(b"data:").strip()
                if data.startswith(b"{") or data == DONE:
                    yield arrived, data

    def _read(self, data: bytes, reply: Reply) -> None:
        if data == DONE:
            reply.finished = True
            return
        try:
            event = _decode(data)
            if event.get("error") or event.get("detail") or event.get("type") in ("error", "response.failed"):
                failed = event.get("response", event)
                raise Failure("error event", f"an answer ended in an error: {failed.get('error') or failed!r:.300}")
            self.dialect.read(event, reply)
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"a reply is not in the {self.server.dialect} dialect: {data[:200].decode(errors='replace')!r}"
            raise Failure("bad reply", message) from None

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """Turns a timeout or a connection's error into a Failure."""
        try:
            yield
        except TimeoutError:
            raise Failure("timeout", f"no whole answer came within --timeout, {self.server.timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise Failure("connection", " ".join(str(error).split()) or repr(error)) from None


def total(counts: list[int | None]) -> int | None:
    """Unknown if any of the counts is."""
    known = [count for count in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None


def _merged(own: Json, extra: Json) -> Json:
    """Objects merge, and a null takes a field away. Fields that only `extra` has stay as they are."""
    both = {
        key: _merged(own[key], value) if isinstance(value, dict) and isinstance(own.get(key), dict) else value
        for key, value in extra.items()
    }
    return {key: value for key, value in (own | both).items() if value is not None}
