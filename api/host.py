"""Finds the plugins and calls their hooks."""

import click
import pluggy

from heddle.api import hooks
from heddle.api.routes import Route


class Host:
    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("heddle")
        self._manager.add_hookspecs(hooks)
        self._manager.load_setuptools_entrypoints("heddle")

    def routes(self) -> list[Route]:
        return [route for routes in self._manager.hook.routes() for route in routes]

    def commands(self) -> list[click.Command]:
        return [command for commands in self._manager.hook.commands() for command in commands]
