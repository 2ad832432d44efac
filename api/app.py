"""The aiohttp application: takes each request to its route's handler, and the result back."""

import asyncio
import codecs
import functools
import logging
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from heddle.api.call import Call
from heddle.api.errors import ApiError, invalid
from heddle.api.guard import Guard
from heddle.api.routes import Route, Stream, to_json
from heddle.api.served import ServedModel
from heddle.core.errors import one_line

MAX_BODY = 16 * 2**20
KEEP_ALIVE_SECONDS = 10

log = logging.getLogger("heddle")


class App:
    def __init__(self, routes: list[Route], guard: Guard) -> None:
        self.models: list[ServedModel] = []  # empty while loading
        self.web = web.Application(client_max_size=MAX_BODY)
        self._guard = guard
        self._calls: set[Call[Any]] = set()
        for route in [Route("GET", "/health", self._health), *routes, Route("*", "/{path:.*}", self._unknown)]:
            self.web.add_routes([web.route(route.method, route.path, functools.partial(self._handle, route))])

    def abort(self, error: ApiError) -> None:
        for call in self._calls:
            call.abort(error)

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        self._calls.add(call := Call[Any](request, self.models))
        try:
            self._guard.check(request)
            if route.request:
                call.body = await _read_body(request, route.request)
            reply = await route.handler(call)
            if isinstance(reply, Stream):
                return await _send_stream(request, reply, route)
            return reply if isinstance(reply, web.StreamResponse) else _json_response(reply)
        except Exception as error:
            told = _for_client(error, route)
            return _json_response(route.errors(told), told.status)
        finally:  # also when the client has left, upon which aiohttp cancels this task
            self._calls.remove(call)
            call.abort(ApiError("The request has ended.", status=499))

    async def _health(self, call: Call[None]) -> dict[str, str]:
        call.models()
        if not all(model.engine.healthy for model in self.models):
            raise ApiError("The model's engine is not responding.", status=503)
        return {"status": "ok"}

    async def _unknown(self, call: Call[None]) -> None:
        methods: set[str] = set()
        for resource in self.web.router.resources():
            methods |= (await resource.resolve(call.http))[1] - {"*"}
        if methods:
            raise ApiError(f"{call.http.path:.200} takes {' or '.join(sorted(methods))}.", status=405)
        raise ApiError(f"There is no route {call.http.path:.200}.", status=404)


async def _read_body(request: web.Request, kind: Any) -> Any:
    """Whatever the content type says, since curl's default is not JSON."""
    try:
        if (request.content_length or 0) > MAX_BODY:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
        return msgspec.json.decode((await request.read()).removeprefix(codecs.BOM_UTF8), type=kind, strict=False)
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The request body is larger than {MAX_BODY // 2**20} MiB.", status=413) from None
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(f"The request body is not valid JSON: {one_line(error)}.") from None


async def _send_stream(request: web.Request, stream: Stream, route: Route) -> web.StreamResponse:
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

    keeper = asyncio.create_task(keep_alive())
    try:
        with suppress(ConnectionError):  # the client has left
            await response.prepare(request)
            while True:
                try:
                    piece = stream.frame(await anext(stream.items))
                except StopAsyncIteration:
                    break
                except Exception as error:
                    await response.write(stream.frame(route.errors(_for_client(error, route))))
                    break
                await response.write(piece)
                quiet = False
    finally:
        keeper.cancel()
    return response


def _json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def _for_client(error: Exception, route: Route) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("%s %s failed", route.method, route.path, exc_info=error)
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
