"""Measures the two limits of a roofline: this machine's memory bandwidth, and its arithmetic throughput."""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from msgspec import Struct

from heddle.core.backends.cpu.memory import Arena
from heddle.core.machine import free_memory, usable_cores
from heddle.perf.hardware import loops, machine
from heddle.perf.hardware.instruction_sets import INSTRUCTION_SETS, InstructionSet
from heddle.perf.hardware.loops import CACHE_LINE_BYTES, PRODUCTS_PER_LANE
from heddle.perf.hardware.model_work import ModelWork

# Which way of reading is fastest differs between processors, so each pair of these is tried.
STREAMS = (1, 2, 4, 8)
PREFETCH_BYTES = (0, 1024, 8192)

MIN_BYTES = 2**31
BYTES_PER_THREAD = 2**27
WEIGHT_BITS = (16, 10.5, 8, 4)  # 10.5 is the CPU back end's default, with the scales of its groups
ARITHMETIC_TRIALS = 10

Work = Callable[[int], float]  # does a piece of the given thread's work, and returns its bytes or operations


class Ceiling(Struct, frozen=True):
    processor: str
    threads: int
    instructions: str
    bytes_read: int
    bytes_per_second: float  # in the best trial
    median_bytes_per_second: float  # is lower where other machines share the memory
    operations_per_second: dict[str, float]  # by dtype. A multiplication and its addition count as two
    work: ModelWork | None
    one_user: dict[str, float]  # decode tokens/s by the weights' bits, at the best bandwidth
    batched: dict[str, float]  # compute-bound tokens/s by dtype


def measure(instructions: str, threads: int | None, seconds: float, work: ModelWork | None) -> Ceiling:
    """By default there is a thread on each core that a CPU quota allows. A model's `work` adds its tokens/s."""
    isa = INSTRUCTION_SETS[instructions]
    cores = machine.cores()[: threads or usable_cores()]
    size = min(max(MIN_BYTES, BYTES_PER_THREAD * len(cores)), free_memory() // 4)
    best, median = bandwidth(isa, cores, size, 0.7 * seconds)  # bandwidth varies most, so it gets most of the time
    peaks = {dtype: arithmetic(isa, dtype, cores, 0.1 * seconds) for dtype in PRODUCTS_PER_LANE}
    return Ceiling(
        processor=machine.processor(),
        threads=len(cores),
        instructions=instructions,
        bytes_read=size,
        bytes_per_second=best,
        median_bytes_per_second=median,
        operations_per_second=peaks,
        work=work,
        one_user={f"{bits} bits": best / work.decode_bytes(bits) for bits in WEIGHT_BITS} if work else {},
        batched={dtype: peak / work.prefill_operations for dtype, peak in peaks.items()} if work else {},
    )


def bandwidth(isa: InstructionSet, cores: list[int], size: int, seconds: float) -> tuple[float, float]:
    """Bytes read a second, at best and as a median."""
    lines = size // len(cores) // CACHE_LINE_BYTES  # for each thread
    buffers: dict[int, np.ndarray] = {}
    sums = np.zeros((len(cores), 1024), np.int32)

    def fill(thread: int) -> float:
        """Each thread writes its own buffer first, so that the buffer lies in that core's NUMA node."""
        buffers[thread] = Arena().zeros((lines, CACHE_LINE_BYTES // 8), np.int64)
        buffers[thread].fill(thread + 1)  # unwritten memory maps to one page of zeros, which the cache would hold
        return 0

    def reader(streams: int, prefetch_bytes: int) -> Work:
        loop = loops.reading(isa, streams, prefetch_bytes)
        lines_per_stream = (lines // streams - 100) | 1  # an odd count puts the streams in different cache sets

        def read(thread: int) -> float:
            loop.run(sums[thread].ctypes.data, buffers[thread].ctypes.data, lines_per_stream)
            return streams * lines_per_stream * CACHE_LINE_BYTES

        return read

    _throughput(fill, cores, 0)
    trials: dict[Work, list[float]] = {reader(*way): [] for way in itertools.product(STREAMS, PREFETCH_BYTES)}
    end = time.perf_counter() + seconds
    while not all(trials.values()) or time.perf_counter() < end:
        for read, speeds in trials.items():
            speeds.append(_throughput(read, cores, 0))
    return max(map(max, trials.values())), max(map(statistics.median, trials.values()))


def arithmetic(isa: InstructionSet, dtype: str, cores: list[int], seconds: float) -> float:
    """Operations a second, in the best trial."""
    loop = loops.multiplying(isa, dtype)
    iterations = 200_000
    # As floats, the factor is too small to move the sums, so they never reach slow values such as infinities.
    sums = np.random.default_rng(0).uniform(1, 2, (len(cores), 1024)).astype(np.float32)
    factor = sums[0] * np.float32(1e-10)

    def multiply(thread: int) -> float:
        loop.run(sums[thread].ctypes.data, factor.ctypes.data, iterations)
        return 2 * PRODUCTS_PER_LANE[dtype] * isa.form.lanes * isa.form.sums * iterations

    return max(_throughput(multiply, cores, seconds / ARITHMETIC_TRIALS) for _ in range(ARITHMETIC_TRIALS))


def _throughput(work: Work, cores: list[int], seconds: float) -> float:
    """Repeats the work on all cores at once, and divides it by the time from the first start to the last end."""
    barrier = threading.Barrier(len(cores))

    def repeat(thread: int) -> tuple[float, float, float]:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(0, {cores[thread]})
        barrier.wait()
        began = time.perf_counter()
        done = work(thread)
        while (now := time.perf_counter()) < began + seconds:
            done += work(thread)
        return began, now, done

    with ThreadPoolExecutor(len(cores)) as pool:
        starts, ends, amounts = zip(*pool.map(repeat, range(len(cores))), strict=True)
    return sum(amounts) / (max(ends) - min(starts))
