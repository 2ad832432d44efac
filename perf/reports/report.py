"""One HTML page for a run, with no scripts and nothing to fetch, and the `report` command."""

import json
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import click

from heddle.perf.cli import options
from heddle.perf.reports import tables
from heddle.perf.reports.markup import tag
from heddle.perf.reports.plots import plots
from heddle.perf.reports.results import Limits, Run, read_run

MOST_ERRORS = 20
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 92rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
svg { max-width: 100%; vertical-align: top }
"""


@click.command()
@click.argument("results", type=options.SOURCE)
@click.option("-o", "--output", type=options.TARGET, help="By default, RESULTS with the suffix .html.")
@click.option("--plots", "folder", type=click.Path(file_okay=False, path_type=Path), help="Also as SVG files, here.")
def report(results: Path, output: Path | None, folder: Path | None) -> None:
    """Make the HTML report of a results file."""
    try:
        run = read_run(results)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    files = {output or results.with_suffix(".html"): page(run)}
    if folder:
        files |= {folder / f"{name}.svg": tostring(plot, "unicode") for name, plot in plots(run)}
    if any(path.resolve() == results.resolve() for path in files):
        raise click.UsageError(f"The report would replace {results}: give it another name with --output.")
    for path, text in files.items():
        keep(path, text)
        click.echo(path)


def keep(path: Path, text: str) -> None:
    """Replaces a file in one step, so that an interruption leaves the old one whole."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device has to stay what it is
            path.write_text(text + "\n", "utf-8")
            return
        draft = (target := path.resolve()).with_name(f"{target.name}.part")
        draft.write_text(text + "\n", "utf-8")
        draft.replace(target)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from None


def page(run: Run) -> str:
    title = "heddle bench: " + ", ".join(server.name for server in run.servers)
    servers = [
        tag("li", f"{s.name}: {tables.described(s)}" + (f", with {json.dumps(s.extra)}" if s.extra else ""))
        for s in run.servers
    ]
    body = [
        tag("h1", title),
        tag("p", f"{run.began}, seed {run.seed}. The client ran on {run.machine}."),
        tag("ul", servers),
    ]
    if len(run.servers) > 1:
        note = "A ratio is the median of the rounds' ratios. Measurements with a failed request are left out."
        body += [tag("h2", "Standings"), tag("p", note), _table(tables.of_standings(run))]
    body += [
        tag("h2", "Plots"),
        tag("p", "Each point is one load, marked with its number of clients or its rate of arrivals."),
        tag("div", [plot for _, plot in plots(run)]),
        tag("h2", "Measurements"),
        tag(
            "p", f"Times are {tables.RANKS}. Prefill counts prompt tokens, and the rest new ones.{_limits(run.limits)}"
        ),
        _table(tables.of_results(run)),
    ]
    if errors := list(dict.fromkeys(f"{result.server}: {error}" for result in run.results for error in result.errors)):
        body += [tag("h2", "First errors"), tag("ul", [tag("li", error) for error in errors[:MOST_ERRORS]])]
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("title", title),
        tag("style", STYLE),
    ]
    html = tag("html", [tag("head", head), tag("body", body)], lang="en")
    return "<!doctype html>\n" + tostring(html, "unicode", method="html")


def _limits(limits: Limits) -> str:
    within = [f"{words} {ms:g} ms" for name, words in tables.TIMES.items() if (ms := getattr(limits, name, None))]
    return f" Goodput is the tokens/s, and the share, of requests within: {', '.join(within)}." if within else ""


def _table(rows: tables.Rows) -> Element:
    lines = [tag("tr", [tag("td" if index else "th", cell) for cell in row]) for index, row in enumerate(rows)]
    return tag("div", [tag("table", lines)])
