"""Compares servers over the rounds of a race."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import median
from typing import TypeVar

from msgspec import Struct

from heddle.perf.reports.results import Result, Run, Status

Key = TypeVar("Key", bound=Hashable)


class Standing(Struct, frozen=True):
    workload: str
    load: str
    server: str
    tokens_per_second: float | None  # the median over the rounds that count
    ratio: float | None  # the median of `ratios`
    ratios: list[float]  # of the first server's speed to this one's, in each round that counts for both
    rounds: int
    left_out: dict[Status, int]  # the rounds that do not count, by their status


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def standings(run: Run) -> list[Standing]:
    """Only a measurement whose status is `ok` counts, since in any other the server did not do the same work."""
    first_server = run.servers[0].name
    found = []
    for (title, load), results in grouped(run.results, lambda result: (result.title, result.load)).items():
        by_server = grouped(results, lambda result: result.server)
        first_speeds = _speeds_by_round(by_server.get(first_server, []))
        for server in run.servers:
            if not (own := by_server.get(server.name)):
                continue
            speeds = _speeds_by_round(own)
            ratios = []
            if server.name != first_server:
                ratios = [first_speeds[number] / speed for number, speed in speeds.items() if number in first_speeds]
            standing = Standing(
                title,
                load,
                server.name,
                tokens_per_second=median(speeds.values()) if speeds else None,
                ratio=median(ratios) if ratios else None,
                ratios=ratios,
                rounds=len(own),
                left_out=dict(Counter(result.status for result in own if result.status != "ok")),
            )
            found.append(standing)
    return found


def _speeds_by_round(results: list[Result]) -> dict[int, float]:
    return {each.round: each.tokens_per_second for each in results if each.status == "ok" and each.tokens_per_second}
