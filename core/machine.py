"""The cores and memory that this process may use. In a container that is less than the host has."""

import ctypes
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from heddle.core.weight_cache.folder import bytes_in_use


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for cgroup in _cgroups(root, "cpu"):
        v1_limit = _read_words(cgroup / "cpu.cfs_quota_us") + _read_words(cgroup / "cpu.cfs_period_us")
        limit = _read_words(cgroup / "cpu.max") or v1_limit
        if limit and limit[0].isdigit():  # no limit is "max" or -1
            quota, period = int(limit[0]), int(limit[1])
            cores = min(cores, max(1, quota // period))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping. Cached files do not count as used, since the kernel gives them back.

    The packed weights that workers have mapped do count: each step would read them from the disk again.
    """
    weights = bytes_in_use()
    meminfo = _read_words(root / "proc/meminfo")
    mapped = 1024 * int(meminfo[meminfo.index("Mapped:") + 1]) if "Mapped:" in meminfo else weights
    free = psutil.virtual_memory().available - min(weights, mapped)
    for cgroup in _cgroups(root, "memory"):
        limit = _read_words(cgroup / "memory.max") or _read_words(cgroup / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _read_words(cgroup / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            used = int(stat.get("anon", stat.get("total_rss", 0)))
            mapped = int(stat.get("file_mapped", stat.get("total_mapped_file", 0)))
            free = min(free, int(limit[0]) - used - min(weights, mapped))
    return max(free, 0)


def trim_heap() -> None:
    """Gives the system the memory that this process has freed, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, whose limits all apply, in cgroup v1 and v2."""
    for line in _read_words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path.startswith("/") and (not controllers or controller in controllers.split(",")):
            cgroup = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (cgroup, *cgroup.parents))


def _read_words(file: Path) -> list[str]:
    return file.read_text().split() if os.access(file, os.R_OK) else []


def sources_digest(package: Path = Path(__file__).parent) -> str:
    """A hash of a package's source, by default the core's, which keys what is derived from it in the user's cache."""
    sources = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
