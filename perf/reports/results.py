"""Sums up a measurement, and keeps a run's results in a file."""

import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from heddle.perf.loadgen.client import Server, Timing, total
from heddle.perf.loadgen.dialects import Json
from heddle.perf.loadgen.load import Outcome
from heddle.perf.loadgen.workloads import Workload

FORMAT = 1
MOST_CACHED = 0.25  # the share of new prompts' tokens that may hit the prefix cache by chance

# Why a measurement's throughput cannot be taken at its word: a request failed, tokens could not be counted, or
# prompts that should have been new came from the prefix cache.
Status = Literal["ok", "failed", "unknown", "cached"]


class Percentiles(Struct, frozen=True):
    """Milliseconds."""

    p50: float
    p90: float
    p99: float


class Limits(Struct, frozen=True):
    """The service-level objectives that goodput counts against, in milliseconds."""

    first_token: float | None = None
    per_token: float | None = None
    latency: float | None = None

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))

    def met_by(self, timing: Timing) -> bool:
        latency = _latency(timing)
        first_token = _first_token(timing) if timing.arrivals else latency  # it came no later than the end
        pairs = (self.first_token, first_token), (self.per_token, _per_token(timing)), (self.latency, latency)
        return all(1000 * (seconds or 0) <= limit for limit, seconds in pairs if limit)


class Goodput(Struct, frozen=True):
    """The throughput of the requests that met every limit."""

    share: float  # of all that were sent, failed ones too
    requests_per_second: float
    tokens_per_second: float | None


class Result(Struct, frozen=True):
    """One measurement: a workload on one server, in one round. Its fields are those of `--json` and the file."""

    workload: str
    streamed: bool
    clients: int | None  # that had a request to send, in a closed loop
    requests: int  # that succeeded
    errors: list[str]
    seconds: float
    prompt_tokens: int | None  # a figure is None if it is unknown
    new_tokens: int | None
    tokens_per_second: float | None  # of prompt tokens for prefill, and of new tokens otherwise
    first_token: Percentiles | None  # time to first token (TTFT)
    gap: Percentiles | None  # inter-token latency (ITL), between a stream's chunks
    latency: Percentiles | None  # end to end
    per_token: Percentiles | None  # time per output token (TPOT)
    requests_per_second: float
    goodput: Goodput | None
    failures: dict[str, int]  # by cause
    rate: float | None  # in an open loop
    sizes: str
    server: str
    round: int
    status: Status = "ok"
    cached_tokens: int | None = None
    idle_clients: int = 0  # that were asked for, and had no request to send
    repeat: int = 1  # tells apart measurements that would have one name

    @property
    def sent(self) -> int:
        return self.requests + len(self.errors)

    @property
    def title(self) -> str:
        return title_of(self.workload, self.sizes)

    @property
    def load(self) -> str:
        if self.rate:
            name = f"{self.rate:g}/s"
        elif self.clients and self.idle_clients:
            name = f"{self.clients} of {self.clients + self.idle_clients} clients"
        else:
            name = "1 client" if self.clients == 1 else f"{self.clients} clients"
        return name if self.repeat == 1 else f"{name} #{self.repeat}"


class ServerInfo(Struct, frozen=True):
    """What a results file records of a server, which leaves out its API key."""

    name: str
    url: str
    model: str | None
    dialect: str
    stream: bool
    extra: Json


class Run(Struct, frozen=True, kw_only=True):
    """A results file."""

    format: int = FORMAT
    began: str
    machine: str  # that the client ran on
    seed: int
    limits: Limits
    servers: list[ServerInfo]
    results: list[Result]

    def add(self, result: Result) -> Result:
        """Adds a result, under a name that no other has in its server's round."""
        taken = {
            (each.title, each.load)
            for each in self.results
            if (each.server, each.round) == (result.server, result.round)
        }
        while (result.title, result.load) in taken:
            result = replace(result, repeat=result.repeat + 1)
        self.results.append(result)
        return result


class _Versioned(Struct):
    format: int


def title_of(workload: str, sizes: str) -> str:
    return f"{workload} ({sizes})" if sizes else workload


def read_run(path: Path) -> Run:
    data = path.read_bytes()
    try:
        found = msgspec.json.decode(data, type=_Versioned).format
        if found == FORMAT:
            return _marked(msgspec.json.decode(data, type=Run))
    except ValueError as error:
        raise ValueError(f"{path} is not a file from `heddle bench --output`: {error}.") from None
    raise ValueError(f"{path} has format {found}, and this release of Heddle reads format {FORMAT}.")


def _marked(stored: Run) -> Run:
    """An older file has no statuses, has 0 for an unknown count, and may give two loads one name."""
    run = replace(stored, results=[])
    for result in stored.results:
        if result.status == "ok":
            if result.tokens_per_second == 0 and not (result.prompt_tokens and result.new_tokens):
                goodput = result.goodput and replace(result.goodput, tokens_per_second=None)
                result = replace(result, status="unknown", tokens_per_second=None, goodput=goodput)
            if result.errors:
                result = replace(result, status="failed")
        run.add(result)
    return run


def percentiles(seconds: list[float | None]) -> Percentiles | None:
    """Computed by nearest rank. A None is skipped."""
    ordered = sorted(each for each in seconds if each is not None)
    if not ordered:
        return None
    return Percentiles(*(1000 * ordered[math.ceil(rank * len(ordered) / 100) - 1] for rank in (50, 90, 99)))


def sum_up(
    outcome: Outcome,
    server: Server,
    workload: Workload,
    limits: Limits,
    round_number: int,
    common_tokens: int | None = None,
) -> Result:
    """With `common_tokens`, only that many at the start of each prompt should have come from the prefix cache."""
    timings = outcome.timings
    failures = outcome.failures
    seconds = outcome.seconds

    def speed(some: list[Timing]) -> float | None:
        tokens = total([workload.counted(t.prompt_tokens, t.new_tokens) for t in some])
        return None if tokens is None else tokens / seconds

    tokens_per_second = speed(timings) or None  # answers without a token tell nothing of a server's speed
    goodput = None
    if limits and (not limits.per_token or _can_time_tokens(timings)):
        good = [timing for timing in timings if limits.met_by(timing)]
        goodput = Goodput(len(good) / (len(timings) + len(failures)), len(good) / seconds, speed(good))
    cached_counts = [t.cached_tokens for t in timings if t.cached_tokens is not None]  # a miss may have no count
    status: Status = "ok"
    if failures:
        status = "failed"
    elif tokens_per_second is None:
        status = "unknown"
    elif common_tokens and _hit_the_cache(timings, common_tokens):
        status = "cached"
    return Result(
        workload=workload.name,
        streamed=server.stream,
        clients=None if workload.rate else min(workload.clients, workload.requests),
        requests=len(timings),
        errors=[str(failure) for failure in failures],
        seconds=seconds,
        prompt_tokens=total([t.prompt_tokens for t in timings]),
        new_tokens=total([t.new_tokens for t in timings]),
        tokens_per_second=tokens_per_second,
        first_token=percentiles([_first_token(t) for t in timings]),
        gap=percentiles([later - earlier for t in timings for earlier, later in itertools.pairwise(t.arrivals)]),
        latency=percentiles([_latency(t) for t in timings]),
        per_token=percentiles([_per_token(t) for t in timings]),
        requests_per_second=len(timings) / seconds,
        goodput=goodput,
        failures=dict(Counter(failure.cause for failure in failures)),
        rate=workload.rate,
        sizes=workload.sizes,
        server=server.name,
        round=round_number,
        status=status,
        cached_tokens=sum(cached_counts) if cached_counts else None,
        idle_clients=0 if workload.rate else max(workload.clients - workload.requests, 0),
    )


def _hit_the_cache(timings: list[Timing], common_tokens: int) -> bool:
    own_tokens = sum(max((t.prompt_tokens or 0) - common_tokens, 0) for t in timings)
    cached_tokens = sum(max((t.cached_tokens or 0) - common_tokens, 0) for t in timings)
    return cached_tokens > MOST_CACHED * own_tokens


def _can_time_tokens(timings: list[Timing]) -> bool:
    """Not if a count is unknown, nor if every answer with several tokens came all at once."""
    if any(t.new_tokens is None for t in timings):
        return False
    longer = [t for t in timings if (t.new_tokens or 0) > len(t.answers)]
    return not longer or any(_per_token(t) is not None for t in longer)


def _first_token(timing: Timing) -> float | None:
    return timing.arrivals[0] - timing.due if timing.arrivals else None


def _per_token(timing: Timing) -> float | None:
    """Unlike a gap, it does not depend on how many tokens a server puts in one chunk."""
    tokens = (timing.new_tokens or 0) / len(timing.answers)
    came_at_once = len(set(timing.arrivals)) < 2  # as through a proxy that buffers
    return None if came_at_once or tokens <= 1 else (timing.ended - timing.arrivals[0]) / (tokens - 1)


def _latency(timing: Timing) -> float:
    return timing.ended - timing.due
