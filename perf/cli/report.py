"""The `report` command, and the writing of every file that `heddle bench` makes."""

from pathlib import Path
from xml.etree.ElementTree import tostring

import click

from heddle.perf.cli import options
from heddle.perf.reports.plots import plots
from heddle.perf.reports.report import html_report
from heddle.perf.reports.results import read_run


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
    files = {output or results.with_suffix(".html"): html_report(run)}
    if folder:
        files |= {folder / f"{name}.svg": tostring(plot, "unicode") for name, plot in plots(run)}
    if any(path.resolve() == results.resolve() for path in files):
        raise click.UsageError(f"The report would replace {results}: give it another name with --output.")
    for path, text in files.items():
        write_file(path, text)
        click.echo(path)


def write_file(path: Path, text: str) -> None:
    """Replaces a file in one step, so that an interruption leaves the old one whole."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device has to stay what it is
            path.write_text(text + "\n", "utf-8")
            return
        target = path.resolve()
        partial = target.with_name(f"{target.name}.part")
        partial.write_text(text + "\n", "utf-8")
        partial.replace(target)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from None
