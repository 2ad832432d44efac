"""What is known of a request once it is over."""

from typing import Any, Literal

from msgspec import Struct

from heddle.api.engine.types import Prompt
from heddle.api.errors import CLIENT_LEFT

Outcome = Literal["ok", "refused", "failed", "cancelled"]


def outcome_of(status: int) -> Outcome:
    if status == CLIENT_LEFT:
        return "cancelled"
    return "ok" if status < 400 else "refused" if status < 500 else "failed"


class Record(Struct, frozen=True, kw_only=True):
    id: str
    time: float  # of arrival, in seconds since 1970
    caller: str  # "" without auth, and where auth refused
    dialect: str  # the plugin that owns the route
    route: str  # as it was declared, such as "GET /v1/models/{name}"
    model: str | None
    outcome: Outcome  # "refused" is a 4xx; "failed" is a 5xx, also after a stream has begun
    status: int  # of the error, if there was one; 499 if the client left
    error_code: str | None
    body_bytes: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_seconds: float | None  # from queueing until the first step that worked on it
    first_token_seconds: float | None  # from arrival
    seconds: float
    # The rest holds the user's text.
    body: Any  # in the route's request type. None without a valid body, or if it may hold an image
    prompts: list[Prompt]  # the source of each image is empty
    answers: list[str]
