"""Compiles kernels into C functions, each when it is first used, and keeps them in the user's cache folder.

A kernel takes only 64-bit integers and pointers, so that one row of an int64 table can hold any call. Nothing here
uses fast-math: LLVM may not reorder a sum, and a NaN stays a NaN.
"""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import numba
import platformdirs
from numba import types
from numba.extending import register_jitable

from heddle.core.backends.cpu.form import FEATURES, SPARE_ADDERS
from heddle.core.machine import sources_digest

Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Words = Annotated[Any, types.CPointer(types.uint32)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INNER: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def inline(function: Callable[..., Any]) -> Any:
    """Decorates a piece of a kernel that is copied into each caller."""
    return numba.njit(forceinline=True, **_INNER)(function)


def shared(function: Callable[..., int]) -> Callable[..., int]:
    """Decorates a function that gives a size which both kernels and plain Python need."""
    return register_jitable(forceinline=True, **_INNER)(function)


def routine(function: Callable[..., Any]) -> Any:
    """Decorates a piece of a kernel that is too large to copy into each caller."""
    return numba.njit(**_INNER)(function)


class Kernel:
    """Decorates a function whose parameters are annotated with `int` or with the pointer types above."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @functools.cached_property
    def compiled(self) -> Any:
        annotations = [parameter.annotation for parameter in inspect.signature(self._function).parameters.values()]
        signature = types.void(
            *(types.int64 if annotation is int else annotation.__metadata__[0] for annotation in annotations)
        )
        return numba.cfunc(signature, cache=_open_cache(), **_OPTIONS)(self._function)


@functools.cache
def _open_cache() -> bool:
    """Point Numba at the cache folder, and return whether it can be written.

    Numba notices a change only in a kernel's own file, so the folder is named for all that a kernel depends on.
    """
    target = f"{numba.__version__} {numba.config.CPU_NAME} {FEATURES} {SPARE_ADDERS}"
    digest = hashlib.sha256(f"{target} {sources_digest()}".encode())
    folder = platformdirs.user_cache_path("heddle") / "kernels" / digest.hexdigest()[:16]
    with suppress(OSError):  # without a cache, each start compiles
        folder.mkdir(parents=True, exist_ok=True)
    numba.config.CACHE_DIR = str(folder)
    return os.access(folder, os.W_OK)
