"""A plugin through which tests look inside a server."""

from heddle.api.plugin import Route, hookimpl


async def stats(call):
    found = call.model().stats()
    return {"running": found.running, "waiting": found.waiting, "pages": found.pages_in_use}


async def fail(call):
    raise RuntimeError("a plugin's bug")


@hookimpl
def routes():
    return [Route("GET", "/stats", stats), Route("GET", "/fail", fail)]
