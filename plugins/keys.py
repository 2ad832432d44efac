"""API keys. Each key is a caller."""

import hashlib
import hmac
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from heddle.api.plugin import StartError, hookimpl


class Settings(Struct, frozen=True):
    api_key: Annotated[list[str], Meta(description="A key that requests must carry.", extra={"secret": True})] = []
    api_key_file: Annotated[list[Path], Meta(description='TOML lines of name = "key".', extra={"secret": True})] = []

    @property
    def active(self) -> bool:
        return bool(self.api_key or self.api_key_file or "LLAMA_SECRET" in os.environ)


class Keys:
    """Looks keys up by a hash under a secret of its own, so that timing tells nothing about them."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)
        self._callers: dict[bytes, str] = {}

    @hookimpl
    def settings(self) -> type[Settings]:
        return Settings

    @hookimpl
    def lifespan(self, settings: Settings) -> None:
        unnamed = [_checked(key, "A key from --api-key, HEDDLE_API_KEY or api_key") for key in settings.api_key]
        if "LLAMA_SECRET" in os.environ:
            unnamed.append(_checked(os.environ["LLAMA_SECRET"], "LLAMA_SECRET"))
        for name, key in (entry for file in settings.api_key_file for entry in _read(file)):
            if (other := self._callers.setdefault(self._digest(key), name)) != name:
                raise StartError(f"{other} and {name} have the same key in the key files.")
        for key in unnamed:
            self._callers.setdefault(self._digest(key), f"key-{hashlib.sha256(key.encode()).hexdigest()[:12]}")

    @hookimpl
    def authenticate(self, request: web.Request) -> str | None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        return next(filter(None, (self._callers.get(self._digest(key.strip())) for key in offered)), None)

    def _digest(self, key: str) -> bytes:
        return hmac.digest(self._secret, key.encode(errors="surrogateescape"), "sha256")


def _read(file: Path) -> Iterator[tuple[str, str]]:
    """A name may have a list of keys, as it does while one replaces another."""
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise StartError(f"The path in --api-key-file cannot be read: {error.strerror}.") from None  # it may be a key
    except ValueError as error:
        place = "".join(re.findall(r" \(at .*\)$", str(error)))  # the rest may quote a key
        raise StartError(
            f'The key file {file} should be UTF-8 with a line name = "key" for each name{place}.'
        ) from None
    if not table:
        raise StartError(f"The key file {file} has no keys.")
    for name, keys in table.items():
        if not name:
            raise StartError(f"A key in {file} has an empty name.")
        for key in keys if isinstance(keys, list) and keys else [keys]:
            yield name, _checked(key, f"The key of {name} in {file}")


def _checked(key: object, source: str) -> str:
    if not isinstance(key, str):
        raise StartError(f"{source} should be text in quotes, after a name that is in quotes too if it has a dot.")
    if not key.strip():
        raise StartError(f"{source} is empty.")
    if not (key.isascii() and key.strip().isprintable()):
        raise StartError(f"{source} has characters that a header cannot carry.")
    return key.strip()
