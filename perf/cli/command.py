"""The `heddle bench` command. Every start of Heddle imports this, so the subcommands are imported only when used."""

import pkgutil

import click

from heddle.api.plugin import hookimpl

SUBCOMMANDS = {
    "run": "heddle.perf.cli.measuring:run",
    "compare": "heddle.perf.cli.measuring:compare",
    "report": "heddle.perf.reports.report:report",
    "ceiling": "heddle.perf.hardware.ceiling:ceiling",
}


class _Bench(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(SUBCOMMANDS[cmd_name]) if cmd_name in SUBCOMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_named = not args or args[0] in (*SUBCOMMANDS, "--help")
        return super().parse_args(ctx, args if is_named else ["run", *args])


@click.group(cls=_Bench)
def bench() -> None:
    """Measure any server, or this machine.

    `heddle bench URL` is short for `heddle bench run URL`.
    """


@hookimpl
def commands() -> list[click.Command]:
    return [bench]
