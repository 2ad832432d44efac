"""The `ceiling` command: the most that this machine's memory and arithmetic allow."""

import itertools
import mmap
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import click
import msgspec
import numpy as np
import psutil
from msgspec import Struct

from heddle.perf.cli import options
from heddle.perf.hardware import loops, machine
from heddle.perf.hardware.loops import FORMS, LINE, PRODUCTS, Form

# Which way of reading is fastest differs between processors, so each is tried.
STREAMS, AHEAD = (1, 2, 4, 8), (0, 1024, 8192)
LEAST_BYTES, BYTES_A_THREAD = 2**31, 2**27
WEIGHT_BITS = (16, 8, 4)
TRIALS = 10

Work = Callable[[int], float]  # does a piece of a thread's work, and returns its size


class Ceiling(Struct, frozen=True):
    processor: str
    threads: int
    instructions: str
    bytes_read: int
    bytes_per_second: float
    median_bytes_per_second: float  # which is less where other machines share the memory
    operations_per_second: dict[str, float]  # a multiplication and its addition count as two
    one_user: dict[str, float]  # tokens/s by the weights' bits, since each token reads them all
    batched: dict[str, float]  # tokens/s by the arithmetic, at two operations for each parameter


def _parameters(text: str) -> float:
    scale = {"M": 1e6, "B": 1e9}.get(text[-1:].upper())
    return options.positive(text[:-1]) * scale if scale else options.positive(text)


@click.command()
@click.option(
    "--parameters",
    type=options.Parsed("count", _parameters, "a count such as 360M or 1.7B"),
    help="Of a model, such as 360M, to print the tokens/s that are possible.",
)
@click.option("--threads", type=click.IntRange(1, len(machine.cores())), help="By default, one on each usable core.")
@click.option("--instructions", type=click.Choice(loops.usable_forms()), help="By default, the widest.")
@click.option("--seconds", type=options.POSITIVE, default=10.0, show_default=True, help="Of measuring, in all.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON.")
def ceiling(
    parameters: float | None, threads: int | None, instructions: str | None, seconds: float, as_json: bool
) -> None:
    """Measure this machine's memory and arithmetic.

    Each figure is the best of several trials, since other work can only lower it.
    """
    cores, name = machine.cores()[:threads], instructions or loops.usable_forms()[0]
    size = min(max(LEAST_BYTES, BYTES_A_THREAD * len(cores)), psutil.virtual_memory().available // 4)
    speed, usual = bandwidth(FORMS[name], cores, size, 0.7 * seconds)  # memory varies most
    peaks = {kind: arithmetic(FORMS[name], kind, cores, 0.1 * seconds) for kind in PRODUCTS}
    one_user = {f"{bits} bits": speed / (parameters * bits / 8) for bits in WEIGHT_BITS} if parameters else {}
    batched = {kind: peak / (2 * parameters) for kind, peak in peaks.items()} if parameters else {}
    found = Ceiling(machine.processor(), len(cores), name, size, speed, usual, peaks, one_user, batched)
    click.echo(msgspec.json.encode(found) if as_json else _text(found))


def bandwidth(form: Form, cores: list[int], size: int, seconds: float) -> tuple[float, float]:
    """Bytes read a second, at best and as a median. Each thread fills its own part, so that it lies near that core."""
    lines, parts = size // len(cores) // LINE, dict[int, np.ndarray]()
    sums = np.zeros((len(cores), 1024), np.int32)

    def fill(thread: int) -> float:
        region = mmap.mmap(-1, lines * LINE, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only some Linux kernels have them
            region.madvise(mmap.MADV_HUGEPAGE)
        parts[thread] = np.frombuffer(region, np.int64)
        parts[thread].fill(thread + 1)  # pages that were never written are all one page, which the cache would hold
        return 0

    def reader(streams: int, ahead: int) -> Work:
        loop, count = loops.reading(form, streams, ahead), (lines // streams - 100) | 1  # streams in different sets

        def read(thread: int) -> float:
            loop.run(sums[thread].ctypes.data, parts[thread].ctypes.data, count)
            return streams * count * LINE

        return read

    _speed(fill, cores, 0)
    trials = {reader(streams, ahead): list[float]() for streams, ahead in itertools.product(STREAMS, AHEAD)}
    end = time.perf_counter() + seconds
    while not all(trials.values()) or time.perf_counter() < end:
        for read, speeds in trials.items():
            speeds.append(_speed(read, cores, 0))
    return max(map(max, trials.values())), max(map(statistics.median, trials.values()))


def arithmetic(form: Form, kind: str, cores: list[int], seconds: float) -> float:
    """Operations a second."""
    loop, count = loops.multiplying(form, kind), 200_000
    # As floats, the factor is too small to move the sums, so they never reach slow values such as infinities.
    sums = np.random.default_rng(0).uniform(1, 2, (len(cores), 1024)).astype(np.float32)
    factor = sums[0] * np.float32(1e-10)

    def multiply(thread: int) -> float:
        loop.run(sums[thread].ctypes.data, factor.ctypes.data, count)
        return 2 * PRODUCTS[kind] * form.lanes * form.sums * count

    return max(_speed(multiply, cores, seconds / TRIALS) for _ in range(TRIALS))


def _speed(work: Work, cores: list[int], seconds: float) -> float:
    """Repeats the work on all cores at once, and divides it by the time from the first start to the last end."""
    barrier = threading.Barrier(len(cores))

    def repeat(thread: int) -> tuple[float, float, float]:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(0, {cores[thread]})
        barrier.wait()
        began, done = time.perf_counter(), work(thread)
        while (now := time.perf_counter()) < began + seconds:
            done += work(thread)
        return began, now, done

    with ThreadPoolExecutor(len(cores)) as pool:
        starts, ends, amounts = zip(*pool.map(repeat, range(len(cores))), strict=True)
    return sum(amounts) / (max(ends) - min(starts))


def _text(found: Ceiling) -> str:
    rows = [
        (f"Memory, reading {found.bytes_read / 2**30:.1f} GiB", found.bytes_per_second / 1e9, "GB/s"),
        ("Memory, the median trial", found.median_bytes_per_second / 1e9, "GB/s"),
        *((f"Arithmetic in {kind}", peak / 1e9, "GOP/s") for kind, peak in found.operations_per_second.items()),
        *((f"One user, weights of {bits}", speed, "tokens/s") for bits, speed in found.one_user.items()),
        *((f"Prompts or a crowd, in {kind}", speed, "tokens/s") for kind, speed in found.batched.items()),
    ]
    head = f"{found.processor}, {found.threads} of {len(machine.cores())} cores, {found.instructions}"
    return "\n".join([head, *(f"{label:<32}{figure:>10,.1f} {unit}" for label, figure, unit in rows)])
