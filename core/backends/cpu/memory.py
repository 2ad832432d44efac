"""Memory for weights, buffers and the KV cache."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE_BYTES = 64
REGION_BYTES = 256 * 2**20


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Arena:
    """Hands out zeroed arrays that start on a cache line and take memory only as they are written.

    They lie end to end in large regions, so that huge pages can back even the small ones.
    """

    def __init__(self, huge_pages: bool = True) -> None:
        self._huge_pages = huge_pages
        self._unused = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._unused):
            region = mmap.mmap(-1, max(size, REGION_BYTES), flags=mmap.MAP_PRIVATE)
            if self._huge_pages:
                with suppress(AttributeError, OSError):  # only some Linux kernels have them
                    region.madvise(mmap.MADV_HUGEPAGE)
            self._unused = np.frombuffer(region, np.uint8)
        array = self._unused[:size]
        self._unused = self._unused[padded(size, CACHE_LINE_BYTES) :]
        return array.view(dtype).reshape(shape)
