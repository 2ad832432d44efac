"""The hooks that a plugin may implement."""

import click
import pluggy

from heddle.api.routes import Route

hookspec, hookimpl = pluggy.HookspecMarker("heddle"), pluggy.HookimplMarker("heddle")


@hookspec
def routes() -> list[Route]:
    """Dialects and pages."""
    raise NotImplementedError


@hookspec
def commands() -> list[click.Command]:
    """Subcommands of `heddle`."""
    raise NotImplementedError
