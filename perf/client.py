"""Sends one completion to an OpenAI-compatible server, and times it."""

import time
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from heddle.perf.workloads import Request

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


class BenchError(Exception):
    """The server could not be measured."""


class Timing(Struct, frozen=True):
    sent: float
    arrivals: list[float]  # of each piece of text; empty when not streamed
    ended: float
    prompt_tokens: int
    new_tokens: int


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Reply(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Reply).decode


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        self._session, self.model = session, model
        self._base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1") + "/v1"

    async def find_model(self) -> None:
        """Take the first that the server lists. Some small servers list none, and need no name."""
        async with self._session.get(f"{self._base}/models") as response:
            if response.ok and (models := (await response.json(content_type=None)).get("data")):
                self.model = models[0]["id"]

    async def complete(self, request: Request, stream: bool) -> Timing:
        body: dict[str, Any] = {"model": self.model, **SAMPLING, **msgspec.structs.asdict(request)}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        arrivals: list[float] = []
        sent, usage = time.perf_counter(), None
        async with self._session.post(f"{self._base}/completions", json=body) as response:
            if not response.ok:
                raise BenchError(f"{response.url} answered {response.status}: {(await response.text())[:300]!r}")
            if not stream:
                usage = _decode(await response.read()).usage
            elif response.content_type != "text/event-stream":
                raise BenchError(f"{response.url} does not stream: add --no-stream")
            else:
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        if (event := _decode(data)).error:
                            raise BenchError(f"a stream ended in an error: {event.error!r:.300}")
                        if event.choices and (
                            event.choices[0].text or (event.choices[0].finish_reason and not arrivals)
                        ):
                            arrivals.append(time.perf_counter())
                        usage = event.usage or usage
        if not usage:
            raise BenchError(f"{response.url} reported no usage, so its tokens cannot be counted")
        return Timing(sent, arrivals, time.perf_counter(), usage.prompt_tokens, usage.completion_tokens)
