"""Compiles kernels into C functions, each when it is first used, and keeps them in the user's cache folder.

A kernel takes only 64-bit integers and pointers, so that one row of an int64 table can hold any call. Nothing here
uses fast-math: LLVM may not reorder a sum, and a NaN stays a NaN.
"""

import functools
import hashlib
import inspect
import os
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numba
import platformdirs
from numba import types
from numba.core import caching, serialize
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from heddle.core.backends.cpu.form import FEATURES, SPARE_ADDERS
from heddle.core.machine import sources_digest

Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Words = Annotated[Any, types.CPointer(types.uint32)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]

# All that compiled code depends on, beside its source.
TARGET = f"{numba.__version__} {numba.config.CPU_NAME} {FEATURES} {SPARE_ADDERS}"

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
        parameters = [types.int64 if annotation is int else annotation.__metadata__[0] for annotation in annotations]
        function: Any = CFunc(self._function, (tuple(parameters), types.void), locals={}, options=_OPTIONS)
        function._cache = _KernelCache(self._function)  # `numba.cfunc` has no way to choose the cache
        function.compile()
        return function


class _CheckedFiles:
    """A file for each kernel, which begins with a checksum. A kernel that cannot be read or kept is compiled again.

    It takes the place of Numba's index and data files, where damage stops every start, or is run as machine code.
    """

    def __init__(self, name: str, source_stamp: object) -> None:
        self._name = name
        self._source_stamp = source_stamp

    def load(self, key: object) -> Any:
        file = self._file(key)
        with suppress(OSError):
            checksum, _, payload = file.read_bytes().partition(b"\n")
            if checksum == self._checksum(file, payload):
                return pickle.loads(payload)
        return None

    def save(self, key: object, kernel: Any) -> None:
        file = self._file(key)
        payload = serialize.dumps(kernel)
        partial = file.with_name(uuid.uuid4().hex)  # other ranks may be writing the same kernel
        try:
            partial.write_bytes(self._checksum(file, payload) + b"\n" + payload)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def _file(self, key: object) -> Path:
        digest = hashlib.sha256(repr((key, self._source_stamp)).encode())
        return _cache_folder() / f"{self._name}.{digest.hexdigest()[:16]}.nbc"

    @staticmethod
    def _checksum(file: Path, payload: bytes) -> bytes:
        return hashlib.sha256(os.fsencode(file.name) + payload).hexdigest().encode()


class _Locator(caching.UserProvidedCacheLocator):
    """Numba's own passes over a folder that it cannot write, although its kernels can be read."""

    @classmethod
    def from_function(cls, function: Callable[..., None], source_file: str) -> "_Locator":
        return cls(function, source_file)

    def get_cache_path(self) -> str:
        return str(_cache_folder())


class _KernelCache(caching.FunctionCache):
    class _impl_class(caching.CompileResultCacheImpl):
        _locator_classes = (_Locator,)

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self._impl.filename_base, self._impl.locator.get_source_stamp())

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Numba's own first imports all that compiling needs, where loading needs only its runtime's symbols."""
        rtsys.initialize(target_context)
        return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, kernel: Any) -> None:
        with suppress(OSError):  # the disk is full or read-only
            super().save_overload(signature, kernel)


@functools.cache
def _cache_folder() -> Path:
    """Numba notices a change only in a kernel's own file, so the folder is named for all that a kernel depends on."""
    digest = hashlib.sha256(f"{TARGET} {sources_digest()}".encode())
    return platformdirs.user_cache_path("heddle") / "kernels" / digest.hexdigest()[:16]
