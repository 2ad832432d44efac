"""Bodies in, and JSON or streams out."""

import asyncio
import codecs
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from heddle.api.errors import ApiError, invalid
from heddle.api.routes import Route, Stream, to_json
from heddle.core.errors import one_line

MAX_BODY = 16 * 2**20
KEEP_ALIVE_SECONDS = 10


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
    response, quiet = web.StreamResponse(headers=headers), True

    async def keep_alive() -> None:
        nonlocal quiet
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if quiet:
                    await response.write(stream.keep_alive)
                quiet = True

    items = aiter(stream.items)
    keeper = asyncio.create_task(keep_alive())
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
        keeper.cancel()
