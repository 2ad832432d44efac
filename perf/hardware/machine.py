"""Names the machine that a figure comes from."""

import os
import platform
import re
from pathlib import Path


def cores() -> list[int]:
    """The ids of the cores that this process may run on. A CPU quota may allow fewer at once."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def processor() -> str:
    """The processor's name, with its family and model, since a virtual machine may give only a brand."""
    file = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", file.read_text() if file.exists() else "", re.MULTILINE))
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else name
