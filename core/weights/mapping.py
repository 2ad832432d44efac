"""Maps one tensor's bytes from its file. The memory is released with the tensor.

The libraries' own maps do not scale. PyTorch's begins at the start of the file, and Linux refuses one that is larger
than the memory, as a shard of 50 GB may be. Python's and NumPy's hold a file descriptor each, and a layer of 512
experts has over a thousand tensors open at once.
"""

import ctypes
import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import BinaryIO

import torch

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
libc.mmap.restype = ctypes.c_ssize_t
libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
if sys.platform == "linux":
    libc.mremap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
    libc.mremap.restype = ctypes.c_ssize_t


def map_bytes(file: Path, start: int, size: int) -> torch.Tensor:
    """A vector of uint8. Writing to it does not change the file."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    with file.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size < start + size:
            raise ValueError("its file is cut off")
        try:
            data = map_range(stream, start, size, mmap.PROT_READ | mmap.PROT_WRITE)
        except OSError as error:
            raise RuntimeError(f"its {size:,} bytes cannot be mapped ({error.strerror})") from None
    return torch.frombuffer(data, dtype=torch.uint8)


def map_range(file: BinaryIO, start: int, size: int, protection: int) -> "ctypes.Array[ctypes.c_ubyte]":
    """The bytes are unmapped when the result is no longer referenced."""
    lead = start % mmap.PAGESIZE
    address = map_pages(lead + size, protection, file.fileno(), start - lead)
    data = (ctypes.c_ubyte * size).from_address(address + lead)
    weakref.finalize(data, libc.munmap, address, lead + size).atexit = False
    return data


def map_pages(size: int, protection: int, descriptor: int = -1, offset: int = 0) -> int:
    """The address of a private mapping, which without a descriptor is of new memory."""
    flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if descriptor == -1 else 0)
    address = libc.mmap(None, size, protection, flags, descriptor, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
