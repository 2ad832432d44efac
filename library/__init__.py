"""Heddle as a Python library: `from heddle import Engine`.

Every worker process and plugin imports this package too, so the names are imported only when they are asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heddle.engine import Engine
    from heddle.errors import HeddleError
    from heddle.results import Choice, Delta, Logprob, Result, ToolCall, Usage
    from heddle.streams import Stream

__all__ = ["Choice", "Delta", "Engine", "HeddleError", "Logprob", "Result", "Stream", "ToolCall", "Usage"]

_MODULES = {"Engine": "engine", "HeddleError": "errors", "Stream": "streams"}  # the other names are in `results`


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'heddle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"heddle.{_MODULES.get(name, 'results')}"), name)


def __dir__() -> list[str]:
    return __all__
