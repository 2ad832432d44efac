"""Sums up a measurement, and keeps a run's results in a file."""

import itertools
import math
from collections import Counter
from pathlib import Path

import msgspec
from msgspec import Struct

from heddle.perf.loadgen.client import Server, Timing
from heddle.perf.loadgen.dialects import Json
from heddle.perf.loadgen.load import Outcome
from heddle.perf.loadgen.workloads import Workload

FORMAT = 1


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
        pairs = (self.first_token, _first_token), (self.per_token, _per_token), (self.latency, _latency)
        return all(1000 * (measure(timing) or 0) <= limit for limit, measure in pairs if limit)


class Goodput(Struct, frozen=True):
    """The throughput of the requests that met every limit."""

    share: float  # of all that were sent, failed ones too
    requests_per_second: float
    tokens_per_second: float


class Result(Struct, frozen=True):
    """One measurement: a workload on one server, in one round. Its fields are those of `--json` and the file."""

    workload: str
    streamed: bool
    clients: int | None  # in a closed loop
    requests: int  # that succeeded
    errors: list[str]
    seconds: float
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float  # of prompt tokens for prefill, and of new tokens otherwise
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

    @property
    def title(self) -> str:
        return title_of(self.workload, self.sizes)

    @property
    def load(self) -> str:
        if self.rate:
            return f"{self.rate:g}/s"
        return "1 client" if self.clients == 1 else f"{self.clients} clients"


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


class _Versioned(Struct):
    format: int


def title_of(workload: str, sizes: str) -> str:
    return f"{workload} ({sizes})" if sizes else workload


def read_run(path: Path) -> Run:
    data = path.read_bytes()
    try:
        found = msgspec.json.decode(data, type=_Versioned).format
        if found == FORMAT:
            return msgspec.json.decode(data, type=Run)
    except ValueError as error:
        raise ValueError(f"{path} is not a file from `heddle bench --output`: {error}.") from None
    raise ValueError(f"{path} has format {found}, and this release of Heddle reads format {FORMAT}.")


def percentiles(seconds: list[float | None]) -> Percentiles | None:
    """Computed by nearest rank. A None is skipped."""
    ordered = sorted(each for each in seconds if each is not None)
    if not ordered:
        return None
    return Percentiles(*(1000 * ordered[math.ceil(rank * len(ordered) / 100) - 1] for rank in (50, 90, 99)))


def sum_up(outcome: Outcome, server: Server, workload: Workload, limits: Limits, round_number: int) -> Result:
    timings = outcome.timings
    failures = outcome.failures
    seconds = outcome.seconds

    def speed(some: list[Timing]) -> float:
        return sum(workload.counted(t.prompt_tokens, t.new_tokens) for t in some) / seconds

    good = [timing for timing in timings if limits.met_by(timing)]
    goodput = Goodput(len(good) / (len(timings) + len(failures)), len(good) / seconds, speed(good))
    return Result(
        workload=workload.name,
        streamed=server.stream,
        clients=None if workload.rate else min(workload.clients, workload.requests),
        requests=len(timings),
        errors=[str(failure) for failure in failures],
        seconds=seconds,
        prompt_tokens=sum(t.prompt_tokens for t in timings),
        new_tokens=sum(t.new_tokens for t in timings),
        tokens_per_second=speed(timings),
        first_token=percentiles([_first_token(t) for t in timings]),
        gap=percentiles([later - earlier for t in timings for earlier, later in itertools.pairwise(t.arrivals)]),
        latency=percentiles([_latency(t) for t in timings]),
        per_token=percentiles([_per_token(t) for t in timings]),
        requests_per_second=len(timings) / seconds,
        goodput=goodput if limits else None,
        failures=dict(Counter(failure.cause for failure in failures)),
        rate=workload.rate,
        sizes=workload.sizes,
        server=server.name,
        round=round_number,
    )


def _first_token(timing: Timing) -> float | None:
    return timing.arrivals[0] - timing.due if timing.arrivals else None


def _per_token(timing: Timing) -> float | None:
    """Unlike a gap, it does not depend on how many tokens a server puts in one chunk."""
    tokens = timing.new_tokens / len(timing.answers) if timing.new_tokens else len(timing.arrivals)
    return (timing.ended - timing.arrivals[0]) / (tokens - 1) if timing.arrivals and tokens > 1 else None


def _latency(timing: Timing) -> float:
    return timing.ended - timing.due
