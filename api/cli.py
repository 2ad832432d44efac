"""The `heddle` command."""

import logging
from typing import Any

import click
import uvloop

from heddle.api import server
from heddle.api.host import Host
from heddle.api.options import options_of
from heddle.api.settings import Settings
from heddle.core.errors import StartError


@click.command(params=list(options_of(Settings)))
@click.argument("model")
@click.pass_obj
def serve(plugins: Host, /, model: str, **settings: Any) -> None:
    """Serve MODEL, a Hugging Face id or a folder.

    Each option may also be a variable: --max-context is HEDDLE_MAX_CONTEXT.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.getLogger("heddle").addHandler(handler)
    logging.getLogger("heddle").setLevel(logging.INFO)
    try:
        uvloop.run(server.serve(model, Settings(**settings), plugins))
    except StartError as error:
        raise click.ClickException(str(error)) from None


def main() -> None:
    host = Host()
    group = click.Group("heddle", [serve, *host.commands()], help="A fast, small server for language models.")
    click.version_option(package_name="heddle")(group)(obj=host)
