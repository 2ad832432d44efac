"""Maps one tensor's bytes from its file. The memory is released with the tensor.

The libraries' own maps do not scale. PyTorch's begins at the start of the file, and Linux refuses one that is larger
than the memory, as a shard of 50 GB may be. Python's and NumPy's hold a file descriptor each, and a layer of 512
experts has over a thousand tensors open at once.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import torch

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def map_bytes(file: Path, start: int, size: int) -> torch.Tensor:
    """A vector of uint8. Writing to it does not change the file."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    lead = start % mmap.PAGESIZE
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    with file.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size < start + size:
            raise ValueError("its file is cut off")
        address = _libc.mmap(None, lead + size, protection, mmap.MAP_PRIVATE, stream.fileno(), start - lead)
        if address == -1:
            raise RuntimeError(f"its {size:,} bytes cannot be mapped ({os.strerror(ctypes.get_errno())})")
    data = (ctypes.c_ubyte * size).from_address(address + lead)
    weakref.finalize(data, _libc.munmap, address, lead + size).atexit = False
    return torch.frombuffer(data, dtype=torch.uint8)
