"""Compares servers over the rounds of a race."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import median
from typing import TypeVar

from msgspec import Struct

from heddle.perf.reports.results import Result, Run

Key = TypeVar("Key", bound=Hashable)


class Standing(Struct, frozen=True):
    workload: str
    load: str
    server: str
    tokens_per_second: float  # the median over the rounds
    ratio: float | None  # the median of `ratios`
    ratios: list[float]  # of the first server's speed to this one's, in each round that both finished


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def standings(run: Run) -> list[Standing]:
    """A measurement with a failed request is left out, since that server did not do the same work."""
    complete = (result for result in run.results if result.tokens_per_second and not result.errors)
    first_server = run.servers[0].name
    found = []
    for (title, load), results in grouped(complete, lambda result: (result.title, result.load)).items():
        first_speeds = _speeds_by_round(results, first_server)
        for server in run.servers:
            speeds = _speeds_by_round(results, server.name)
            if not speeds:
                continue
            ratios = []
            if server.name != first_server:
                ratios = [first_speeds[number] / speed for number, speed in speeds.items() if number in first_speeds]
            ratio = median(ratios) if ratios else None
            found.append(Standing(title, load, server.name, median(speeds.values()), ratio, ratios))
    return found


def _speeds_by_round(results: list[Result], server: str) -> dict[int, float]:
    return {result.round: result.tokens_per_second for result in results if result.server == server}
