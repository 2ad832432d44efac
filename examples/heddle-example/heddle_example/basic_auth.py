"""An auth scheme: HTTP Basic."""

import base64
import hmac
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from heddle.api.plugin import hookimpl

Login = Annotated[str, Meta(pattern="^[^:]+:.+$")]


class Settings(Struct):
    basic_login: Annotated[list[Login], Meta(description="NAME:PASSWORD.", extra={"secret": True})] = []

    @property
    def active(self) -> bool:
        return bool(self.basic_login)


@hookimpl
def settings() -> type[Settings]:
    return Settings


@hookimpl
def authenticate(request: web.Request, settings: Settings) -> str | None:
    offered = request.headers.get("Authorization", "").encode(errors="replace")
    for login in settings.basic_login:
        if hmac.compare_digest(offered, b"Basic " + base64.b64encode(login.encode())):
            return login.partition(":")[0]
    return None
