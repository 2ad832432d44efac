"""Results as rows of text, for the terminal and for the report."""

from collections.abc import Mapping

from heddle.perf.loadgen.workloads import Workload
from heddle.perf.reports.results import Percentiles, Result, Run, ServerInfo, title_of
from heddle.perf.reports.standings import standings

Rows = list[list[str]]  # the first row has the headings

TIMES = {"first_token": "first token", "per_token": "per token", "gap": "gap", "latency": "whole request"}
PERCENTILES = "p50 / p90 / p99"


def causes(failures: Mapping[str, int]) -> str:
    return ", ".join(f"{cause}: {count}" for cause, count in failures.items())


def described(server: ServerInfo) -> str:
    return f"{server.model or server.url}, {'streamed' if server.stream else 'not streamed'}, {server.dialect}"


def cells(result: Result) -> dict[str, str]:
    """A result's cells, by their headings."""
    good = result.goodput
    return {
        "workload": result.title,
        "requests": str(result.requests),
        "load": result.load,
        "round": str(result.round),
        "server": result.server,
        "tokens/s": f"{result.tokens_per_second:.1f}" if result.prompt_tokens + result.new_tokens else "-",
        "goodput": f"{good.tokens_per_second:.1f} ({good.share:.0%})" if good else "",
        **{f"{words}, ms": _times(getattr(result, name)) for name, words in TIMES.items()},
        "failed": causes(result.failures),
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
        "failed",
    ]


def of_results(run: Run) -> Rows:
    names = headings(run)
    return [names, *([row[name] for name in names] for row in map(cells, run.results))]


def of_standings(run: Run) -> Rows:
    rows = [["workload", "load", "server", "median tokens/s", f"{run.servers[0].name} over it", "in each round"]]
    for each in standings(run):
        ratio = f"{each.ratio:.2f}x" if each.ratio else ""
        ratios = " ".join(f"{one:.2f}" for one in each.ratios)
        rows.append([each.workload, each.load, each.server, f"{each.tokens_per_second:.1f}", ratio, ratios])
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
        least = {"workload": title, "load": 11, "server": server, "goodput": 14, "gap, ms": 16, "per token, ms": 16}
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


def _times(times: Percentiles | None) -> str:
    if not times:
        return "-"
    return " / ".join(f"{ms:.1f}" if ms < 10 else f"{ms:.0f}" for ms in (times.p50, times.p90, times.p99))
