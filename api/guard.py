"""Keeps a server without keys to the people who are meant to reach it."""

import ipaddress
import socket

from aiohttp import web
from yarl import URL

from heddle.api.errors import ApiError
from heddle.api.settings import Settings
from heddle.core.errors import StartError


class Guard:
    """A web page can make a browser call a local server, directly or by rebinding its own name to 127.0.0.1."""

    def __init__(self, settings: Settings) -> None:
        try:
            addresses = socket.getaddrinfo(settings.host or None, None, flags=socket.AI_PASSIVE)
        except (OSError, UnicodeError):
            raise StartError(f"--host {settings.host} is not an address of this machine.") from None
        self._loopback = all(_is_local(str(address[4][0])) for address in addresses)
        self._names = {_host_of(f"//{name}") for name in (settings.host, *settings.allowed_host)} - {"", "0.0.0.0"}
        if not self._loopback and not settings.allow_unauthenticated:
            raise StartError(
                f"--host {settings.host} would let anyone who can reach this machine use the model: "
                "add --allow-unauthenticated if that is meant."
            )

    def check(self, request: web.Request) -> None:
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        if self._loopback and host and not self._admits(_host_of(f"//{host}")):
            raise ApiError(f"The host {host!r:.200} is refused: admit a proxy's name with --allowed-host.", status=403)
        if origin and origin.partition("//")[2] != host and not self._admits(_host_of(origin)):
            raise ApiError(f"The origin {origin!r:.200} is refused: admit its name with --allowed-host.", status=403)

    def _admits(self, name: str) -> bool:
        return name in self._names or _is_local(name)


def _host_of(url: str) -> str:
    try:
        return (URL(url).host or "").lower()
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
