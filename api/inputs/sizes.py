"""Measures an input without copying it, since even one copy of a huge text holds the GIL for too long."""

from msgspec import Struct, structs

ITEM = 4  # what a number, or a place in a list or an object, counts as: about a token's characters


def size_of(value: object, limit: int) -> int:
    """Its characters, roughly. It stops once they are beyond the limit."""
    size = 0
    pending = [value]
    while pending and size <= limit:
        match value := pending.pop():
            case str():
                size += len(value)
            case list() | dict():
                size += ITEM * len(value)
                if size <= limit and value:
                    pending += _children(value)
            case Struct():
                size += ITEM
                pending += filter(None, structs.astuple(value))
    return size


def _children(value: list[object] | dict[object, object]) -> list[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return [] if set(map(type, value)) == {int} else value  # token ids
