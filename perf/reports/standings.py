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
    tokens_per_second: float  # the median
    ratio: float | None  # the median of `ratios`
    ratios: list[float]  # of the first server's speed to this one's, in each round that both finished


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def standings(run: Run) -> list[Standing]:
    """A measurement with a failed request is left out, since that server did not do the same work."""
    found, leader = [], run.servers[0].name
    whole = (result for result in run.results if result.tokens_per_second and not result.errors)
    for (title, load), results in grouped(whole, lambda result: (result.title, result.load)).items():
        lead = {result.round: result.tokens_per_second for result in results if result.server == leader}
        for server in run.servers:
            if own := {result.round: result.tokens_per_second for result in results if result.server == server.name}:
                ratios = [lead[n] / own[n] for n in own if n in lead and server.name != leader]
                ratio = median(ratios) if ratios else None
                found.append(Standing(title, load, server.name, median(own.values()), ratio, ratios))
    return found
