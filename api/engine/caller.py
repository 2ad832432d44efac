"""Who is asking, and on what terms."""

from typing import Annotated

from msgspec import Meta, Struct

Limit = Annotated[int, Meta(ge=0, le=10**15)]


class Caller(Struct, frozen=True):
    """A limit of None leaves it to the server's flag, and 0 lifts it."""

    name: str
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1  # of its share, while others want the engine too
    concurrent_requests: Limit | None = None
    tokens_per_minute: Limit | None = None

    def __post_init__(self) -> None:
        self.name.encode()  # either fault would otherwise only show on the way to the engine, or in it
        if not self.weight > 0:
            raise ValueError(f"A caller's weight has to be above 0, got {self.weight}")
