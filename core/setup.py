"""All that a process needs to know to load a model."""

from typing import Literal

from msgspec import Struct

from heddle.core.architecture import Architecture
from heddle.core.errors import StartError, size_text
from heddle.core.machine import free_memory

BackendName = Literal["cpu", "reference"]
WEIGHT_BYTES = {"cpu": 2, "reference": 4}


class Setup(Struct, frozen=True, kw_only=True):
    folder: str
    architecture: Architecture
    drawable: int  # tokens that the tokenizer has; the output layer may have spare rows
    backend: BackendName
    threads: int
    max_running: int
    max_context: int | None = None
    cache_memory: int | None = None


def check_weights_fit(setup: Setup) -> int:
    """Returns the bytes that they will take."""
    size, free = setup.architecture.parameters * WEIGHT_BYTES[setup.backend], free_memory()
    if size > free:
        raise StartError(
            f"The model's weights need {size_text(size)} of memory, but only {size_text(free)} is free: "
            "serve a smaller model, or give the server more memory."
        )
    return size
