"""The cores and memory that this process may use. In a container that is less than the host has."""

import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping. Cached files do not count as used, since the kernel gives them back."""
    free = psutil.virtual_memory().available
    for group in _groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            free = min(free, int(limit[0]) - int(stat.get("anon", stat.get("total_rss", 0))))
    return max(free, 0)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, whose limits all apply, in cgroup v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path.startswith("/") and (not controllers or controller in controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if os.access(file, os.R_OK) else []


def sources_digest() -> str:
    """Of this package as it is installed, for what is made from it and kept in the user's cache."""
    return hashlib.sha256(
        b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    ).hexdigest()
