"""Triton's cache of compiled kernels, made safe against damaged files and against a full or read-only disk."""

import functools
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager

CHECKSUM = ".sha256"  # the suffix of a file that holds another's


class CheckedCache(FileCacheManager):
    """A file counts only if it matches its checksum. Otherwise Triton compiles it again."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._leave_cache()

    def get_file(self, filename: str) -> str | None:
        path = super().get_file(filename)
        return path if path and _is_whole(path) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename) if self.get_file(f"__grp__{filename}") else None
        return group if group and all(map(_is_whole, group.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        try:
            return self._put_with_checksum(data, filename)
        except OSError:
            self._leave_cache()
            return self._put_with_checksum(data, filename)

    def _put_with_checksum(self, data: Any, filename: str) -> str:
        path = super().put(data, filename)
        super().put(_checksum(path), filename + CHECKSUM)
        return path

    def _leave_cache(self) -> None:
        """Triton reads each kernel back from its files, so they have to go somewhere."""
        self.cache_dir = os.path.join(_temporary_folder(), self.key)
        os.makedirs(self.cache_dir, exist_ok=True)


@functools.cache
def _temporary_folder() -> str:
    return tempfile.mkdtemp(prefix="heddle-")


def _checksum(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _is_whole(path: str) -> bool:
    with suppress(OSError):
        return Path(path + CHECKSUM).read_bytes() == _checksum(path)
    return False
