"""Maps an entry, on huge pages: decode is 3% slower on small ones.

Recent kernels map a file of XFS or ext4 on huge pages. Where they do not, a thread moves the weights to anonymous huge
pages at the same addresses, a chunk at a time, while the model is already running.
"""

import ctypes
import errno
import mmap
import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from heddle.core.machine import free_memory
from heddle.core.weights.mapping import libc, map_pages, map_range

HUGE_PAGE_BYTES = 2**21
MOVE_BYTES = 16 * HUGE_PAGE_BYTES  # at a time. An entry that is smaller stays where it is
MIN_HUGE_SHARE = 0.5
HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
MADV_POPULATE_READ = 22  # Linux 5.14
MREMAP_MAYMOVE, MREMAP_FIXED = 1, 2


def map_file(file: BinaryIO, size: int) -> np.ndarray:
    """Read-only bytes. The file stays open, along with any lock on it, for as long as some of it is mapped."""
    data = np.frombuffer(memoryview(map_range(file, 0, size, mmap.PROT_READ)), np.uint8)
    data.flags.writeable = False
    _advise_huge_pages(data.ctypes.data, size)
    return data


def read_in(data: np.ndarray) -> None:
    """Raises OSError for a sector that cannot be read, where touching its page would end the process."""
    if sys.platform != "linux" or not libc.madvise(data.ctypes.data, len(data), MADV_POPULATE_READ):
        return
    if (number := ctypes.get_errno()) != errno.EINVAL:  # which is an older kernel's answer
        raise OSError(number, os.strerror(number))


def ensure_huge_pages(data: np.ndarray) -> None:
    """For the whole of a mapping that has been read in."""
    if len(data) >= MOVE_BYTES:
        threading.Thread(target=_move_if_worthwhile, args=(data,), name="huge-pages", daemon=True).start()


def _move_if_worthwhile(data: np.ndarray) -> None:
    """Not if that would push the file out of the page cache, since the next start would have to read the disk."""
    with suppress(OSError):
        has_huge_pages = "[never]" not in HUGE_PAGE_SETTING.read_text()
        if has_huge_pages and _huge_bytes(data) < MIN_HUGE_SHARE * len(data) and len(data) < free_memory():
            _move(data)


def _huge_bytes(data: np.ndarray) -> int:
    smaps = Path("/proc/self/smaps").read_bytes()
    found = re.search(rb"^0*%x-.*?^FilePmdMapped: *(\d+)" % data.ctypes.data, smaps, re.MULTILINE | re.DOTALL)
    return 1024 * int(found[1]) if found else 0


def _move(data: np.ndarray) -> None:
    """Another thread that reads a chunk as it is replaced waits in the kernel, and then finds the same bytes."""
    start = data.ctypes.data
    end = start + len(data)
    for boundary in range(start - start % HUGE_PAGE_BYTES, end, MOVE_BYTES):
        first = max(start, boundary)
        _move_chunk(first, min(end, boundary + MOVE_BYTES) - first)


def _move_chunk(address: int, size: int) -> None:
    """Once moved, the copy leaves a hole that another thread may map, so only what is around it is unmapped."""
    size += -size % mmap.PAGESIZE
    room_bytes = size + HUGE_PAGE_BYTES
    room = map_pages(room_bytes, mmap.PROT_READ | mmap.PROT_WRITE)
    _advise_huge_pages(room, room_bytes)
    lead = (address - room) % HUGE_PAGE_BYTES  # so that the copy's huge pages fit the destination's
    copy = room + lead
    ctypes.memmove(copy, address, size)
    if libc.mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) == -1:
        libc.munmap(copy, size)
    if lead:
        libc.munmap(room, lead)
    libc.munmap(copy + size, HUGE_PAGE_BYTES - lead)


def _advise_huge_pages(address: int, size: int) -> None:
    if sys.platform == "linux":
        libc.madvise(address, size, mmap.MADV_HUGEPAGE)
