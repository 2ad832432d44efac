"""One line of JSON for each request."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, structs

from heddle.api.plugin import Record, StartError, hookimpl, to_json


class Settings(Struct, frozen=True):
    request_log: Annotated[Path | None, Meta(description="A file to append to. By default, standard output.")] = None
    request_log_text: Annotated[bool, Meta(description="Log prompts and answers too.")] = False


class RequestLog:
    _file = 1  # a descriptor
    _torn = False  # a full disk has left half a line

    @hookimpl
    def settings(self) -> type[Settings]:
        return Settings

    @hookimpl
    def lifespan(self, settings: Settings) -> None:
        if settings.request_log and settings.request_log.name != "-":
            try:
                self._file = os.open(settings.request_log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            except OSError as error:
                raise StartError(f"--request-log {settings.request_log} cannot be opened: {error.strerror}.") from None

    @hookimpl
    def finished(self, record: Record, settings: Settings) -> None:
        fields = structs.asdict(record)
        for name in ("body",) if settings.request_log_text else ("body", "prompts", "answers"):
            del fields[name]
        fields = {name: round(value, 4) if isinstance(value, float) else value for name, value in fields.items()}
        fields["time"] = datetime.fromtimestamp(record.time, UTC)
        rest = b"\n" * self._torn + to_json(fields) + b"\n"
        while rest:
            rest = rest[os.write(self._file, rest) :]
            self._torn = bool(rest)
