"""The `run` and `compare` commands."""

import resource
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop

from heddle.perf.cli import options
from heddle.perf.cli.planning import Wishes, plan_for, server_for
from heddle.perf.hardware import machine
from heddle.perf.loadgen.client import Server
from heddle.perf.loadgen.pausing import Pauser, check_pausable, pausing
from heddle.perf.loadgen.race import Plan, Unmeasurable, prepare, race
from heddle.perf.reports import tables
from heddle.perf.reports.report import keep, page
from heddle.perf.reports.results import Entrant, Run
from heddle.perf.reports.standings import standings

# Reads the options that follow one server of a race, and stops at the next server.
_ENTRANT = click.Command(
    "compare",
    params=[
        *options.SERVER,
        click.Option(["--api-key"], help="Sent as a bearer token."),
        click.Option(["--pid"], type=click.IntRange(1), help="Its process, to pause with its children while idle."),
    ],
    context_settings={"allow_extra_args": True, "allow_interspersed_args": False},
    add_help_option=False,
)


class _Compare(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Options of the server before them, or of all if before the first"):
            formatter.write_dl([record for option in _ENTRANT.params if (record := option.get_help_record(ctx))])


@click.command(params=[*options.SERVER, *options.LOAD, *options.OUTPUT])
@click.argument("url")
@click.option("--api-key", envvar="HEDDLE_API_KEY", help="Sent as a bearer token.")
def run(url: str, as_json: bool, output: Path | None, report: Path | None, **flags: Any) -> None:
    """Measure the server at URL."""
    wishes = Wishes(**{name: flags.pop(name) for name in Wishes.__struct_fields__})
    plan = plan_for(wishes)
    _measure([server_for(None, url, _given(flags), wishes, plan)], plan, as_json, output, report)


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
    wishes, servers = Wishes(**flags), list[Server]()
    plan = plan_for(wishes, rounds)
    common, rest = _leading_flags(list(words))
    while rest:
        name, _, url = rest[0].partition("=")
        if not name or not url or name in (server.name for server in servers):
            raise click.UsageError(f"{rest[0]!r} is not NAME=URL, with a name of its own.")
        own, rest = _leading_flags(rest[1:])
        servers.append(server_for(name, url, common | own, wishes, plan))
    if len(servers) < 2:
        raise click.UsageError("A race needs two servers or more, each as NAME=URL.")
    _measure(servers, plan, as_json, output, report)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _leading_flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    here = click.get_current_context()
    context = _ENTRANT.make_context(here.info_name, words, here.parent, help_option_names=[])
    if pid := context.params["pid"]:
        try:
            check_pausable(pid)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="'--pid'") from None
    return _given(context.params), context.args


def _measure(servers: list[Server], plan: Plan, as_json: bool, output: Path | None, report: Path | None) -> None:
    async def work(pauser: Pauser) -> Run:
        ready = await prepare(servers, plan)
        run = Run(
            began=datetime.now(UTC).isoformat(timespec="seconds"),
            machine=f"{machine.processor()}, {len(machine.cores())} cores",
            seed=plan.seed,
            limits=plan.limits,
            servers=msgspec.convert(ready, list[Entrant], from_attributes=True),
            results=[],
        )
        table = tables.Running(run, plan.workloads)
        if not as_json:
            click.echo(table.head())
        try:
            async for result in race(ready, plan, pauser):
                run.results.append(result)
                if output:
                    keep(output, msgspec.json.format(msgspec.json.encode(run)).decode())
                if report:
                    keep(report, page(run))
                click.echo(msgspec.json.encode(result) if as_json else table.row(result))
        finally:
            pauser.resume_all()  # before anything that could block, as a full pipe does
            if len(servers) > 1 and (found := standings(run)):
                lines = [msgspec.json.encode(standing).decode() for standing in found]
                click.echo("\n".join(lines) if as_json else "\n" + tables.aligned(tables.of_standings(run)))
        return run

    files = [path.resolve() for path in (output, report, getattr(plan.source, "path", None)) if path]
    if len(set(files)) < len(files):
        raise click.UsageError("Each of --prompts, --output and --report needs a file of its own.")
    with suppress(ValueError, OSError):  # each request in flight holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        with pausing([server.pid for server in servers if server.pid]) as pauser:
            results = uvloop.run(work(pauser)).results
    except Unmeasurable as error:
        raise click.ClickException(str(error)) from None
    if errors := [error for result in results for error in result.errors]:
        causes = tables.causes(sum((Counter(result.failures) for result in results), Counter()))
        raise click.ClickException(
            f"{len(errors)} requests failed ({causes}), and are not counted. The first: {errors[0]}."
        )
