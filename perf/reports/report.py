"""One HTML page for a run, with no scripts and nothing to fetch."""

import json
from xml.etree.ElementTree import Element, tostring

from heddle.perf.reports import tables
from heddle.perf.reports.markup import tag
from heddle.perf.reports.plots import plots
from heddle.perf.reports.results import Limits, Run, ServerInfo

MAX_ERRORS = 20
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 92rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
svg { max-width: 100%; vertical-align: top }
"""


def html_report(run: Run) -> str:
    title = "heddle bench: " + ", ".join(server.name for server in run.servers)
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("title", title),
        tag("style", STYLE),
    ]
    html = tag("html", [tag("head", head), tag("body", _body(run, title))], lang="en")
    return "<!doctype html>\n" + tostring(html, "unicode", method="html")


def _body(run: Run, title: str) -> list[Element]:
    body = [
        tag("h1", title),
        tag("p", f"{run.began}, seed {run.seed}. The client ran on {run.machine}."),
        tag("ul", [tag("li", _server_line(server)) for server in run.servers]),
    ]
    if len(run.servers) > 1:
        note = "A ratio is the median of the rounds' ratios. Only the rounds without a mark count."
        body += [tag("h2", "Standings"), tag("p", note), _table(tables.of_standings(run))]
    legend = f"Times are {tables.PERCENTILES}. Prefill counts prompt tokens, and the rest new ones."
    statuses = {result.status for result in run.results}
    body += [
        tag("h2", "Plots"),
        tag("p", "Each dot is one load, with its clients or its rate of arrivals. A cross is one that does not count."),
        tag("div", [plot for _, plot in plots(run)]),
        tag("h2", "Measurements"),
        tag("p", legend + _goodput_note(run.limits)),
        _table(tables.of_results(run)),
        *(tag("p", f"{status}: {meaning}") for status, meaning in tables.MARKS.items() if status in statuses),
    ]
    errors = [f"{result.server}: {error}" for result in run.results for error in result.errors]
    if errors:
        distinct = list(dict.fromkeys(errors))
        body += [tag("h2", "First errors"), tag("ul", [tag("li", error) for error in distinct[:MAX_ERRORS]])]
    return body


def _server_line(server: ServerInfo) -> str:
    line = f"{server.name}: {tables.described(server)}"
    return f"{line}, with {json.dumps(server.extra)}" if server.extra else line


def _goodput_note(limits: Limits) -> str:
    within = [f"{words} {ms:g} ms" for name, words in tables.TIMES.items() if (ms := getattr(limits, name, None))]
    return f" Goodput is the tokens/s, and the share, of requests within: {', '.join(within)}." if within else ""


def _table(rows: tables.Rows) -> Element:
    lines = [tag("tr", [tag("td" if index else "th", cell) for cell in row]) for index, row in enumerate(rows)]
    return tag("div", [tag("table", lines)])
