"""The live display of one measurement."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from heddle.perf.loadgen.client import Failure, Timing, total
from heddle.perf.loadgen.load import Watcher
from heddle.perf.loadgen.workloads import Workload


@contextmanager
def progress(label: str, workload: Workload) -> Iterator[Watcher]:
    """It counts whole requests and redraws only twice a second, since the server may share these cores."""
    if not sys.stderr.isatty():
        yield lambda _ended: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    figures = TextColumn("{task.fields[speed]} tokens/s, {task.fields[failed]} failed")
    display = Progress(*columns, figures, console=Console(stderr=True), refresh_per_second=2, transient=True)
    task = display.add_task(label, total=workload.requests * workload.turns, speed="unknown", failed=0)
    began = time.perf_counter()
    tokens: int | None = 0
    failed = 0

    def watch(ended: Timing | Failure) -> None:
        nonlocal tokens, failed
        if isinstance(ended, Failure):
            failed += 1
        else:
            tokens = total([tokens, workload.counted(ended.prompt_tokens, ended.new_tokens)])
        speed = "unknown" if tokens is None else f"{tokens / (time.perf_counter() - began):,.0f}"
        display.update(task, advance=1, speed=speed, failed=failed)

    with display:
        yield watch
