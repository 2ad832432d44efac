"""Bodies in, and JSON or streams out."""

import asyncio
import codecs
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from aiohttp import web

from heddle.api.errors import ApiError, invalid
from heddle.api.http.routes import Route, Stream, to_json
from heddle.core.errors import one_line

MAX_BODY = 16 * 2**20
KEEP_ALIVE_SECONDS = 10
STALL_CHECKS = 8  # within --stall-seconds
MAX_UNSENT = 2**16  # bytes of a stream in the kernel, which would otherwise hide a slow reader behind megabytes


async def read_body(request: web.Request, route: Route) -> Any:
    """Whatever the content type says, since curl's default is not JSON."""
    try:
        if (request.content_length or 0) > MAX_BODY:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
        data = (await request.read()).removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(data, type=route.request, strict=False)
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The request body is larger than {MAX_BODY // 2**20} MiB.", status=413) from None
    except msgspec.ValidationError as error:
        raise invalid(error, route.invalid_status) from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(f"The request body is not valid JSON: {one_line(error)}.", status=route.invalid_status) from None


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")


async def send_stream(request: web.Request, stream: Stream, on_error: Callable[[Exception], Any]) -> web.StreamResponse:
    """`on_error` makes the last item of a stream that fails. A client that leaves cancels the task."""
    # The last header tells nginx to pass each piece on as it comes.
    headers = {"Content-Type": stream.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    quiet = True  # nothing was sent since the last keep-alive was due

    async def keep_alive() -> None:
        nonlocal quiet
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if quiet and request.transport and not request.transport.get_write_buffer_size():
                    await response.write(stream.keep_alive)
                quiet = True

    if connection := request.get_extra_info("socket"):
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT)
    items = aiter(stream.items)
    keeping_alive = asyncio.create_task(keep_alive())
    try:
        await response.prepare(request)
        while True:
            try:
                piece = stream.frame(await anext(items))
            except StopAsyncIteration:
                return response
            except Exception as error:
                await response.write(stream.frame(on_error(error)))
                return response
            await response.write(piece)
            quiet = False
    except ConnectionError:
        raise asyncio.CancelledError from None
    finally:
        keeping_alive.cancel()


async def drop_stalled(server: web.Server, seconds: float) -> NoReturn:
    """Closes each connection whose client has taken nothing of its reply for that long, which cancels its call."""
    # How many checks in a row have found a connection with that same number of bytes to send.
    checks: dict[tuple[asyncio.Transport, int], int] = {}
    while True:
        await asyncio.sleep(seconds / STALL_CHECKS)
        transports = [each.transport for each in server.connections if each.transport]
        states = [(each, size) for each in transports if (size := each.get_write_buffer_size())]
        checks = {state: checks.get(state, 0) + 1 for state in states}
        for (transport, _), count in checks.items():
            if count > STALL_CHECKS:
                transport.abort()
