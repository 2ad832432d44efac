"""Results as rows of text, for the terminal and for the report."""

import math
from collections.abc import Mapping

from heddle.perf.loadgen.workloads import Workload
from heddle.perf.reports.results import Percentiles, Result, Run, ServerInfo, title_of
from heddle.perf.reports.standings import Standing, standings

Rows = list[list[str]]  # the first row has the headings

TIMES = {"first_token": "first token", "per_token": "per token", "gap": "gap", "latency": "whole request"}
PERCENTILES = "p50 / p90 / p99"
MARKS = {
    "failed": "Some requests failed, and the figures are only those of the others.",
    "unknown": "The server gave no count of tokens above 0, in its replies or by /tokenize, so tokens/s is unknown.",
    "cached": "Prompts that should be new came from the prefix cache, so the figures are too good. Use a new --seed.",
}


def causes(failures: Mapping[str, int]) -> str:
    return ", ".join(f"{cause}: {count}" for cause, count in failures.items())


def described(server: ServerInfo) -> str:
    return f"{server.model or server.url}, {'streamed' if server.stream else 'not streamed'}, {server.dialect}"


def left_out(standing: Standing) -> str:
    return ", ".join(f"{count} of {standing.rounds} {status}" for status, count in standing.left_out.items())


def cells(result: Result) -> dict[str, str]:
    """A result's cells, by their headings."""
    cached_tokens = result.cached_tokens
    return {
        "workload": result.title,
        "requests": str(result.requests),
        "load": result.load,
        "round": str(result.round),
        "server": result.server,
        "tokens/s": _speed(result),
        "goodput": _goodput(result),
        "cached": _percent(cached_tokens / result.prompt_tokens) if cached_tokens and result.prompt_tokens else "-",
        **{f"{words}, ms": _times(getattr(result, name)) for name, words in TIMES.items()},
        "failed": f"{len(result.errors)} of {result.sent} ({causes(result.failures)})" if result.errors else "",
    }


def headings(run: Run) -> list[str]:
    """The headings of the columns that apply to this run."""
    is_streamed = any(server.stream for server in run.servers)
    return [
        *("workload", "requests", "load"),
        *(["round", "server"] if len(run.servers) > 1 else []),
        "tokens/s",
        *(["goodput"] if run.limits else []),
        *(f"{words}, ms" for name, words in TIMES.items() if is_streamed or name == "latency"),
        "cached",
        "failed",
    ]


def of_results(run: Run) -> Rows:
    names = headings(run)
    return [names, *([row[name] for name in names] for row in map(cells, run.results))]


def of_standings(run: Run) -> Rows:
    versus = f"{run.servers[0].name} over it"
    rows = [["workload", "load", "server", "median tokens/s", versus, "in each round", "rounds left out"]]
    for each in standings(run):
        speed = f"{each.tokens_per_second:.1f}" if each.tokens_per_second else "-"
        ratio = f"{each.ratio:.2f}x" if each.ratio else ""
        ratios = " ".join(f"{one:.2f}" for one in each.ratios)
        rows.append([each.workload, each.load, each.server, speed, ratio, ratios, left_out(each)])
    return rows


def aligned(rows: Rows, widths: list[int] | None = None) -> str:
    """The first column is aligned left, and the others right."""
    first, *rest = widths or [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]).rstrip() for row in rows)


class LiveTable:
    """The table of results, printed a row at a time, so that its widths are set before its figures are known."""

    def __init__(self, run: Run, workloads: list[Workload]) -> None:
        self._run = run
        self._names = headings(run)
        title = max(len(title_of(workload.name, workload.sizes)) for workload in workloads)
        server = max(len(server.name) for server in run.servers)
        load = 18 if any(not each.rate and each.clients > each.requests for each in workloads) else 11
        least = {"workload": title, "load": load, "server": server, "tokens/s": 15, "goodput": 14}
        least |= {"gap, ms": 16, "per token, ms": 16}
        self._widths = [max(len(name), least.get(name, 21 if name.endswith("ms") else 0)) for name in self._names]

    def head(self) -> str:
        run = self._run
        lines = [f"{server.name}: {described(server)}" for server in run.servers] + [run.machine]
        about = "\n".join(lines) if len(run.servers) > 1 else described(run.servers[0])
        percentiles = [PERCENTILES if name.endswith("ms") else "" for name in self._names]
        return f"{about}, seed {run.seed}\n{aligned([self._names, percentiles], self._widths)}"

    def row(self, result: Result) -> str:
        row = cells(result)
        return aligned([[row[name] for name in self._names]], self._widths)


def _speed(result: Result) -> str:
    if result.tokens_per_second is None:
        return result.status
    figure = f"{result.tokens_per_second:.1f}"
    return figure if result.status == "ok" else f"{result.status} ({figure})"


def _goodput(result: Result) -> str:
    if not (good := result.goodput):
        return "unknown"
    figure = "unknown" if good.tokens_per_second is None else f"{good.tokens_per_second:.1f}"
    return f"{figure} ({_percent(good.share)})"


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(round(100 * share, 6))}%"


def _times(times: Percentiles | None) -> str:
    if not times:
        return "-"
    return " / ".join(f"{ms:.1f}" if ms < 10 else f"{ms:.0f}" for ms in (times.p50, times.p90, times.p99))
