"""The `run` and `compare` commands, which measure servers and print the results."""

import resource
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop
from msgspec import Struct

from heddle.perf.cli import options
from heddle.perf.cli.planning import LoadOptions, plan_for, server_for
from heddle.perf.cli.report import write_file
from heddle.perf.hardware import machine
from heddle.perf.loadgen.client import Server
from heddle.perf.loadgen.pausing import Pauser, check_pausable, pausing
from heddle.perf.loadgen.race import Plan, Unmeasurable, prepare, race
from heddle.perf.reports import tables
from heddle.perf.reports.report import html_report
from heddle.perf.reports.results import Result, Run, ServerInfo
from heddle.perf.reports.standings import standings

UNKNOWN_EXIT_STATUS = 3  # 1 is a failure, and 2 is a mistake on the command line

# Reads the options that follow one server of a race, and stops at the next server.
_SERVER_PARSER = click.Command(
    "compare",
    params=[
        *options.SERVER,
        click.Option(["--api-key"], help="Sent as a bearer token."),
        click.Option(["--pid"], type=click.IntRange(1), help="Its process, to pause with its children while idle."),
    ],
    context_settings={"allow_extra_args": True, "allow_interspersed_args": False},
    add_help_option=False,
)


class _Outputs(Struct, frozen=True):
    """Where the results go: the values of `options.OUTPUT`."""

    as_json: bool
    results_file: Path | None
    report_file: Path | None

    def save(self, run: Run) -> None:
        if self.results_file:
            write_file(self.results_file, msgspec.json.format(msgspec.json.encode(run)).decode())
        if self.report_file:
            write_file(self.report_file, html_report(run))


class _Compare(click.Command):
    """Adds each server's own options to the help."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Options of the server before them, or of all if before the first"):
            formatter.write_dl([record for option in _SERVER_PARSER.params if (record := option.get_help_record(ctx))])


@click.command(params=[*options.SERVER, *options.LOAD, *options.OUTPUT])
@click.argument("url")
@click.option("--api-key", envvar="HEDDLE_API_KEY", help="Sent as a bearer token.")
def run(url: str, as_json: bool, output: Path | None, report: Path | None, **flags: Any) -> None:
    """Measure the server at URL."""
    load = LoadOptions(**{name: flags.pop(name) for name in LoadOptions.__struct_fields__})
    plan = plan_for(load)
    server = server_for(None, url, _given(flags), load, plan)
    _measure([server], plan, _Outputs(as_json, output, report))


@click.command(cls=_Compare, params=[*options.LOAD, *options.OUTPUT], context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="NAME=URL [OPTIONS] NAME=URL [OPTIONS]...")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Each has new prompts.")
def compare(
    words: tuple[str, ...], rounds: int, as_json: bool, output: Path | None, report: Path | None, **flags: Any
) -> None:
    """Race servers in alternating rounds.

    A ratio is the first server's speed over another's.

    \b
    heddle bench compare -w chat ours=localhost:8000 theirs=localhost:8001 --model m
    """
    load = LoadOptions(**flags)
    plan = plan_for(load, rounds)
    servers: list[Server] = []
    common, rest = _leading_flags(list(words))
    while rest:
        name, _, url = rest[0].partition("=")
        if not name or not url or name in (server.name for server in servers):
            raise click.UsageError(f"{rest[0]!r} is not NAME=URL, with a name of its own.")
        own, rest = _leading_flags(rest[1:])
        servers.append(server_for(name, url, common | own, load, plan))
    if len(servers) < 2:
        raise click.UsageError("A race needs two servers or more, each as NAME=URL.")
    _measure(servers, plan, _Outputs(as_json, output, report))


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _leading_flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Parses the server options at the start of `words`. Returns those that were given, and the remaining words."""
    here = click.get_current_context()
    context = _SERVER_PARSER.make_context(here.info_name, words, here.parent, help_option_names=[])
    if pid := context.params["pid"]:
        try:
            check_pausable(pid)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="'--pid'") from None
    return _given(context.params), context.args


def _measure(servers: list[Server], plan: Plan, outputs: _Outputs) -> None:
    _refuse_shared_files(plan, outputs)
    _raise_open_file_limit()
    try:
        with pausing([server.pid for server in servers if server.pid]) as pauser:
            run = uvloop.run(_race_and_print(servers, plan, pauser, outputs))
    except Unmeasurable as error:
        raise click.ClickException(str(error)) from None
    statuses = {result.status for result in run.results}
    for status in ("cached", "unknown"):
        if status in statuses:
            click.echo(f"{status}: {tables.MARKS[status]}", err=True)
    _raise_if_any_failed(run.results)
    if "unknown" in statuses:
        raise click.exceptions.Exit(UNKNOWN_EXIT_STATUS)


async def _race_and_print(servers: list[Server], plan: Plan, pauser: Pauser, outputs: _Outputs) -> Run:
    """Prints and saves each result as it comes, so that an interrupted run keeps what had finished."""
    ready = await prepare(servers, plan)
    run = Run(
        began=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=f"{machine.processor()}, {len(machine.cores())} cores",
        seed=plan.seed,
        limits=plan.limits,
        servers=msgspec.convert(ready, list[ServerInfo], from_attributes=True),
        results=[],
    )
    table = tables.LiveTable(run, plan.workloads)
    if not outputs.as_json:
        click.echo(table.head())
    try:
        async for measured in race(ready, plan, pauser):
            result = run.add(measured)
            outputs.save(run)
            click.echo(msgspec.json.encode(result) if outputs.as_json else table.row(result))
    finally:
        pauser.resume_all()  # before printing, which blocks on a full pipe
        if len(servers) > 1:
            _print_standings(run, outputs.as_json)
    return run


def _print_standings(run: Run, as_json: bool) -> None:
    found = standings(run)
    if not found:
        return
    if as_json:
        click.echo("\n".join(msgspec.json.encode(standing).decode() for standing in found))
    else:
        click.echo("\n" + tables.aligned(tables.of_standings(run)))


def _refuse_shared_files(plan: Plan, outputs: _Outputs) -> None:
    prompt_file = getattr(plan.source, "path", None)
    files = [path.resolve() for path in (outputs.results_file, outputs.report_file, prompt_file) if path]
    if len(set(files)) < len(files):
        raise click.UsageError("Each of --prompts, --output and --report needs a file of its own.")


def _raise_open_file_limit() -> None:
    """Each request in flight holds a socket."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _raise_if_any_failed(results: list[Result]) -> None:
    errors = [error for result in results for error in result.errors]
    if not errors:
        return
    failures: Counter[str] = Counter()
    for result in results:
        failures.update(result.failures)
    sent = sum(result.sent for result in results)
    raise click.ClickException(
        f"{len(errors)} of {sent} requests failed ({tables.causes(failures)}), and are not counted. "
        f"The first: {errors[0]}."
    )
