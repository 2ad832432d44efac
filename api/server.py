"""The life of the front process: listen, load, serve, stop."""

import asyncio
import errno
import gc
import logging
import os
import signal
from contextlib import AsyncExitStack

from aiohttp import web
from yarl import URL

from heddle.api.app import App
from heddle.api.errors import ApiError
from heddle.api.guard import Guard
from heddle.api.host import Host, claim
from heddle.api.settings import Settings
from heddle.api.startup import start_model
from heddle.api.templates import choose_template
from heddle.core.errors import StartError
from heddle.scheduler.supervisor import Supervisor

log = logging.getLogger("heddle")


async def serve(settings: Settings, host: Host) -> None:
    """Returns on SIGINT or SIGTERM. It listens before it loads, so that a busy port shows at once."""
    named = [(owner, name, each) for owner, offered in host.ask("templates") for name, each in offered.items()]
    templates = claim("the template", named)
    template = choose_template(settings.chat_template, templates) if settings.chat_template else None
    guard = Guard(settings, host)
    async with AsyncExitStack() as stack:
        app = App(host, guard, await host.start(stack))
        runner = web.AppRunner(app.web, handler_cancellation=True, access_log=None, shutdown_timeout=2)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        url = await _listen(runner, settings)
        # A download cannot be interrupted politely, and there is nothing to finish yet.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stack.callback((engine := Supervisor()).stop)
        app.site.models.append(model := await start_model(settings, template, engine))
        gc.freeze()  # a full collection over transformers' objects would stall every stream
        relay = asyncio.create_task(engine.relay())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, relay.cancel)
        log.info("Auth: %s", ", ".join(host.authenticators) or "none")
        log.info("Serving %s at %s", model.description.name, url / "v1")
        await asyncio.wait([relay])
        reason = "The server is shutting down." if relay.cancelled() else "The model's engine has failed."
        app.abort(ApiError(reason, status=503))
        if not relay.cancelled():
            relay.result()


async def _listen(runner: web.AppRunner, settings: Settings) -> URL:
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
