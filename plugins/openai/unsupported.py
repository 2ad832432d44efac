"""Fields that would change the answer and that Heddle cannot honour. A request that sets one is refused.

A request type marks such a field by its annotation. Clients often send every field with its default, so the annotation
also says at which values the field asks for nothing.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from msgspec import Struct

from heddle.api.plugin import ApiError


class Neutral(Struct, frozen=True):
    """Marks an unsupported field. It passes if it is null, or has a value that this `accepts`."""

    accepts: Callable[[Any], bool]


def is_empty(value: Any) -> bool:
    """The number 0 is not, since `prompt_logprobs: 0` asks for something."""
    return value is False or value in ("", [], {})


def one_of(*values: Any) -> Neutral:
    return Neutral(lambda value: is_empty(value) or value in values)


Unsupported = Annotated[Any, Neutral(is_empty)]
OnlyTrue = Annotated[bool | None, Neutral(lambda value: value)]
OnlyOne = Annotated[float | None, Neutral(lambda value: value == 1)]
UpToZero = Annotated[float | None, Neutral(lambda value: value <= 0)]
UpToOne = Annotated[float | None, Neutral(lambda value: value <= 1)]
BelowZero = Annotated[float | None, Neutral(lambda value: value < 0)]


def refuse_unsupported(request: Struct, within: str = "") -> None:
    """`within` is the path of a struct that is a part of the body, such as "options."."""
    for name, neutral in _marked_fields(type(request)).items():
        value = getattr(request, name)
        if value is not None and not neutral.accepts(value):
            raise unsupported(within + name)


def unsupported(field: str) -> ApiError:
    return ApiError(f"This server does not support {field}.", param=field, code="unsupported_parameter")


@functools.cache
def _marked_fields(kind: type) -> dict[str, Neutral]:
    hints = get_type_hints(kind, include_extras=True)
    marks = ((name, mark) for name, hint in hints.items() for mark in getattr(hint, "__metadata__", ()))
    return {name: mark for name, mark in marks if isinstance(mark, Neutral)}
