"""The life of the front process: listen, load, serve, stop."""

import asyncio
import errno
import gc
import logging
import os
import resource
import signal
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from typing import Any, NoReturn, TypeVar

from aiohttp import web
from yarl import URL

from heddle.api.config.settings import Settings
from heddle.api.engine.registry import settings_of_each, start_models
from heddle.api.engine.resolve import resolve_model
from heddle.api.errors import ApiError
from heddle.api.extensions.manager import Host, claim
from heddle.api.http.app import App
from heddle.api.http.guard import Guard
from heddle.api.http.transport import drop_stalled
from heddle.api.inputs.templates import Template
from heddle.api.inputs.tools import ToolFormat
from heddle.core.errors import StartError
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.multihost.follower import follow_front
from heddle.scheduler.supervision.supervisor import Supervisor

T = TypeVar("T")

log = logging.getLogger("heddle")


async def serve(settings: Settings, host: Host) -> None:
    """Returns on SIGINT or SIGTERM. It listens before it loads, so that a busy port shows at once."""
    cluster = Cluster.from_environment(settings.ranks)
    if cluster.host:
        return await follow(settings, cluster)
    named = [(owner, name, each) for owner, offered in host.ask("templates") for name, each in offered.items()]
    templates = claim("the template", [entry for entry in named if isinstance(entry[2], Template)])
    formats = claim("the tool format", [entry for entry in named if isinstance(entry[2], ToolFormat)])
    each, guard = settings_of_each(settings, cluster), Guard(settings, host)
    async with AsyncExitStack() as stack:
        app = App(host, guard, await host.start(stack))
        signals = Signals()  # only now, since a plugin's start may block the loop
        runner = web.AppRunner(app.web, handler_cancellation=True, access_log=None, shutdown_timeout=2)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        url = await _listen(runner, settings)
        assert runner.server
        stack.callback(asyncio.create_task(drop_stalled(runner.server, settings.stall_seconds)).cancel)
        clusters = [cluster] + [Cluster()] * len(settings.extra_model)
        engines = [await stack.enter_async_context(Supervisor(own, settings.hang_seconds)) for own in clusters]
        if not (models := await signals.unless_stopped(start_models(each, templates, formats, engines))):
            return
        app.site.models.extend(models)
        gc.freeze()  # a full collection over transformers' objects would stall every stream
        log.info("Auth: %s", ", ".join(host.authenticators) or "none")
        log.info(
            "Serving %s at %s",
            ", ".join(name for model in models for name in (model.description.name, *model.description.adapters)),
            url / "v1",
        )
        reason, failures = "The model's engine has failed.", [engine.failure for engine in engines]
        try:
            await signals.unless_stopped(_first_failure(failures))
            log.info("Stopping: running requests have %g seconds. Another signal ends them now", settings.drain_seconds)
            reason = "The server is shutting down."
            await signals.unless_stopped(app.drain(settings.drain_seconds), *failures)
            for failure in filter(asyncio.Task.done, failures):
                failure.result()
        finally:
            app.abort(ApiError(reason, status=503))


async def _first_failure(failures: list["asyncio.Task[NoReturn]"]) -> None:
    (await asyncio.wait(failures, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()


async def follow(settings: Settings, cluster: Cluster) -> None:
    """On every host but the first there is no front: only ranks, and their supervisor."""
    signals = Signals()
    work = asyncio.create_task(follow_front(cluster, settings.hang_seconds, lambda: resolve_model(settings, cluster)))
    await signals.unless_stopped(asyncio.shield(work))
    # The front has most likely had the same signal, and needs these ranks until it has drained.
    await signals.unless_stopped(asyncio.wait([work], timeout=settings.drain_seconds + 1))
    work.cancel()


class Signals:
    def __init__(self) -> None:
        self._received = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._received.release)

    async def unless_stopped(self, work: Awaitable[T], *others: asyncio.Future[Any]) -> T | None:
        """The work's result. A signal, or the end of one of the others, cancels it."""
        task, stop = asyncio.ensure_future(work), asyncio.create_task(self._received.acquire())
        await asyncio.wait([task, stop, *others], return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        return None if task.cancel() else task.result()


async def _listen(runner: web.AppRunner, settings: Settings) -> URL:
    with suppress(ValueError, OSError):  # each connection is a file, and the usual soft limit is 1,024
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=4096).start()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(
                f"Port {settings.port} is in use: stop what holds it, or choose another with --port."
            ) from None
        cause = os.strerror(error.errno) if error.errno else error
        raise StartError(f"Cannot listen on {settings.host}, port {settings.port}: {cause}.") from None
    return URL.build(scheme="http", host=runner.addresses[0][0], port=runner.addresses[0][1])
