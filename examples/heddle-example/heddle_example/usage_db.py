"""A log sink: each request's tokens, in SQLite."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from heddle.api.plugin import Record, hookimpl


class Settings(Struct):
    usage_db: Annotated[Path | None, Meta(description="An SQLite file to count tokens in.")] = None

    @property
    def active(self) -> bool:
        return self.usage_db is not None


class UsageDb:
    @hookimpl
    def settings(self) -> type[Settings]:
        return Settings

    @hookimpl
    def lifespan(self, settings: Settings) -> closing[sqlite3.Connection]:
        self.db = sqlite3.connect(str(settings.usage_db), check_same_thread=False)  # finished has its own thread
        self.db.execute("create table if not exists usage (caller, dialect, prompt_tokens, completion_tokens)")
        return closing(self.db)

    @hookimpl
    def finished(self, record: Record) -> None:
        row = record.caller, record.dialect, record.prompt_tokens, record.completion_tokens
        with self.db:
            self.db.execute("insert into usage values (?, ?, ?, ?)", row)
