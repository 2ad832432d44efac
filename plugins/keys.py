"""API keys. Each key is a caller. The key files are read again when they change."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import secrets
import tomllib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from heddle.api.plugin import Caller, StartError, hookimpl

RELOAD_SECONDS = 0.5
TERMS = Caller.__struct_fields__[1:]

log = logging.getLogger("heddle")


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
        self._callers: dict[bytes, Caller] = {}
        self._unnamed: list[str] = []
        self._files: dict[Path, list[tuple[Caller, str]]] = {}

    @hookimpl
    def settings(self) -> type[Settings]:
        return Settings

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, settings: Settings) -> AsyncIterator[None]:
        self._unnamed = [_checked(key, "A key from --api-key, HEDDLE_API_KEY or api_key") for key in settings.api_key]
        if "LLAMA_SECRET" in os.environ:
            self._unnamed.append(_checked(os.environ["LLAMA_SECRET"], "LLAMA_SECRET"))
        stamps = _stamps(settings.api_key_file)
        self._load(settings.api_key_file)
        watcher = asyncio.create_task(self._watch(stamps))
        yield
        watcher.cancel()

    @hookimpl
    def authenticate(self, request: web.Request) -> Caller | None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        return next(filter(None, (self._callers.get(self._digest(key.strip())) for key in offered)), None)

    async def _watch(self, loaded: dict[Path, object]) -> None:
        seen = tried = loaded
        while loaded:
            await asyncio.sleep(RELOAD_SECONDS)
            before, seen = seen, await asyncio.to_thread(_stamps, list(loaded))
            if seen == before and seen != tried:  # a file that is still changing may be half written
                tried = seen
                try:
                    await asyncio.to_thread(self._load, [file for file in seen if seen[file] != loaded[file]])
                except StartError as error:
                    log.warning("%s The keys stay as they were", error)
                else:
                    loaded = seen
                    log.info("The keys were read again: there are %d", len(self._callers))

    def _load(self, changed: list[Path]) -> None:
        """Changes nothing unless all is well."""
        files = self._files | {file: list(_read(file)) for file in changed}
        callers, named = dict[bytes, Caller](), dict[str, Caller]()
        for caller, key in (entry for entries in files.values() for entry in entries):
            if (other := callers.setdefault(self._digest(key), caller)).name != caller.name:
                raise StartError(f"{other.name} and {caller.name} have the same key in the key files.")
            if named.setdefault(caller.name, caller) != caller:
                raise StartError(f"Two key files give {caller.name} different weights or limits.")
        for key in self._unnamed:
            callers.setdefault(self._digest(key), Caller(f"key-{hashlib.sha256(key.encode()).hexdigest()[:12]}"))
        self._files, self._callers = files, callers

    def _digest(self, key: str) -> bytes:
        return hmac.digest(self._secret, key.encode(errors="surrogateescape"), "sha256")


def _stamps(files: list[Path]) -> dict[Path, object]:
    """What changes with each file. A pipe can be read only once, so it counts as never changing."""

    def stamp(file: Path) -> object:
        try:
            found = file.stat()
            return (found.st_ino, found.st_size, found.st_ctime_ns) if file.is_file() else None
        except OSError:
            return None

    return {file: stamp(file) for file in files}


def _read(file: Path) -> Iterator[tuple[Caller, str]]:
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
    for name, entry in table.items():
        if not name:
            raise StartError(f"A key in {file} has an empty name.")
        caller, keys = _read_table(name, entry, file) if isinstance(entry, dict) else (Caller(name), entry)
        for key in keys if isinstance(keys, list) and keys else [keys]:
            yield caller, _checked(key, f"The key of {name} in {file}")


def _read_table(name: str, table: dict[str, Any], file: Path) -> tuple[Caller, object]:
    terms = {field.replace("-", "_"): value for field, value in table.items()}
    if (keys := terms.pop("key", None)) is None or not terms.keys() <= set(TERMS):
        raise StartError(
            f"The table of {name} in {file} needs key, and may only have {', '.join(TERMS)} beside it. "
            'Lines of name = "key" go above the first table, with the name in quotes if it has a dot.'
        )
    try:
        return msgspec.convert(terms | {"name": name}, Caller), keys
    except msgspec.ValidationError as error:
        problem, _, field = str(error).replace("`", "").replace(" | null", "").partition(" - at $.")
        raise StartError(f"The {field} of {name} in {file} is not valid: {problem.lower()}.") from None


def _checked(key: object, source: str) -> str:
    if not isinstance(key, str):
        raise StartError(f"{source} should be text in quotes.")
    if not key.strip():
        raise StartError(f"{source} is empty.")
    if not (key.isascii() and key.strip().isprintable()):
        raise StartError(f"{source} has characters that a header cannot carry.")
    return key.strip()
