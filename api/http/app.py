"""The aiohttp application: takes each request past auth to its route's handler, and the result back."""

import asyncio
import functools
import logging
import re
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import hdrs, web

from heddle.api.errors import CLIENT_LEFT, ApiError
from heddle.api.extensions.discovery import blaming
from heddle.api.extensions.manager import Host, claim
from heddle.api.extensions.sinks import Sink
from heddle.api.http.call import Call, Site
from heddle.api.http.guard import Guard
from heddle.api.http.routes import Route, Stream
from heddle.api.http.transport import MAX_BODY, json_response, read_body, send_stream

OWN = "heddle"  # the owner of the routes that no plugin adds
REPLY_HEADERS = web.RequestKey("reply headers", dict)

log = logging.getLogger("heddle")


class Health(msgspec.Struct):
    status: str


class App:
    def __init__(self, host: Host, guard: Guard, sinks: list[Sink]) -> None:
        self.site = Site([], [], host.admit, bool(host.authenticators))
        self.web = web.Application(client_max_size=MAX_BODY)
        self.web.on_response_prepare.append(self._add_headers)
        self._host, self._guard, self._sinks = host, guard, sinks
        self._calls: set[Call[Any]] = set()
        health = Route("GET", "/health", self._health, reply=Health, public=True, polled=True)
        owned = []
        for owner, routes in [(OWN, [health]), *host.ask("routes")]:
            with blaming(owner, "give its routes"):
                msgspec.inspect.multi_type_info([kind for r in routes for kind in (r.request, r.reply, r.error_type)])
                owned += [(owner, route) for route in routes]
        claim("the route", [(owner, name, route) for owner, route in owned for name in _names_of(route)])
        self.site.routes.extend(route for _, route in owned)
        for owner, route in [*owned, (OWN, Route("*", "/{path:(?s:.*)}", self._unknown))]:
            with blaming(owner, "give its routes"):
                self.web.add_routes(
                    [web.route(route.method.upper(), route.path, functools.partial(self._handle, owner, route))]
                )

    async def drain(self, seconds: float) -> None:
        """Admit no more jobs, and wait for the calls under way."""
        for model in self.site.models:
            model.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._calls:
                    await asyncio.sleep(0.05)

    def abort(self, error: ApiError) -> None:
        for call in self._calls:
            call.abort(error)

    async def _handle(self, owner: str, route: Route, request: web.Request) -> web.StreamResponse:
        if preflight := self._guard.preflight(request):
            return preflight
        self._calls.add(call := Call[Any](request, self.site))
        call.reply_headers["X-Request-Id"] = call.id
        request[REPLY_HEADERS], status = call.reply_headers, 200
        told: ApiError | None = None

        def shaped(error: Exception) -> Any:
            nonlocal told
            told = _for_client(error, route)
            return route.errors(told)

        try:
            self._guard.check(request)
            if not route.public:
                call.terms = await self._host.authenticate(request)
            if route.request:
                call.body = await read_body(request, route)
            reply = await route.handler(call)
            if isinstance(reply, Stream):
                return await send_stream(request, reply, shaped)
            response = reply if isinstance(reply, web.StreamResponse) else json_response(reply)
            status = response.status
            return response
        except asyncio.CancelledError:  # aiohttp cancels the task when the client leaves
            status = CLIENT_LEFT
            raise
        except web.HTTPRedirection as redirect:
            status = redirect.status
            raise
        except Exception as error:
            body = shaped(error)
            assert told
            return json_response(body, told.status, told.headers)
        finally:
            self._calls.remove(call)
            record = call.end(owner, route, told.status if told else status, told.code if told else None)
            if not route.polled or record.outcome == "refused":
                for sink in self._sinks:
                    sink.put(record)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(self._guard.cors_headers(request))
        response.headers.update(request.get(REPLY_HEADERS, {}))

    async def _health(self, call: Call[None]) -> Health:
        """200 only while the server can generate."""
        call.models()
        for model in self.site.models:
            model.check_health()
        return Health("ok")

    async def _unknown(self, call: Call[None]) -> None:
        methods: set[str] = set()
        for resource in self.web.router.resources():
            methods |= (await resource.resolve(call.http))[1] - {"*"}
        if allowed := ", ".join(sorted(methods)):
            raise ApiError(f"{call.http.path:.200} takes only {allowed}.", status=405, headers={"Allow": allowed})
        raise ApiError(f"There is no route {call.http.path:.200}.", status=404)


def _names_of(route: Route) -> list[str]:
    """What it claims. Paths that differ only in their variables' names are the same."""
    methods = sorted(hdrs.METH_ALL) if route.method == "*" else [route.method.upper()]
    return [f"{method} {re.sub('{.*?}', '{}', route.template)}" for method in methods]


def _for_client(error: Exception, route: Route) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPError):
        return ApiError(error.text or error.reason, status=error.status)
    log.error("%s %s failed", route.method, route.path, exc_info=error)
    return ApiError("The server failed on this request. Its log has the cause.", status=500)
