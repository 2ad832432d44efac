"""The `heddle` command."""

import argparse
import os
import sys
from collections.abc import Coroutine, Iterable
from typing import Any, NoReturn

import click
import uvloop

from heddle.api.cli import check as checking
from heddle.api.cli.logs import logging_to_stderr
from heddle.api.config.settings import Settings
from heddle.api.config.sources import ConfigFile, Configuration
from heddle.api.extensions.discovery import blaming, find_plugins
from heddle.api.extensions.manager import Host, claim
from heddle.api.http import server
from heddle.api.http.app import OWN
from heddle.core.errors import StartError


def main() -> None:
    try:
        # These three decide which plugins there are, and so which commands and flags.
        early = argparse.ArgumentParser("heddle", add_help=False, allow_abbrev=False)
        early.add_argument("--config")
        early.add_argument("--plugin", action="append")
        early.add_argument("--disable-plugin", action="append")
        flags, rest = early.parse_known_args()
        own = Configuration({OWN: Settings}, file := ConfigFile(flags.config))
        disabled = own.value("disable_plugin", flags.disable_plugin) or []
        host = Host(find_plugins(own.value("plugin", flags.plugin) or [], disabled), disabled)
        _group(host, Configuration({OWN: Settings, **dict(host.ask("settings"))}, file))(rest, "heddle")
    except StartError as error:
        sys.exit(f"Error: {error}")


def _group(host: Host, configuration: Configuration) -> click.Group:
    def options(names: Iterable[str] = configuration.settings) -> list[click.Parameter]:
        config = click.Option(["--config"], metavar="PATH", help="A file of settings. [default: heddle.toml]")
        return [config, *(configuration.settings[name].option() for name in names if name != "model")]

    def settings_for_model(flags: dict[str, Any]) -> Settings:
        context = click.get_current_context()
        if context.args:  # click would print them, and they may be keys
            raise click.UsageError("There are words to spare: give one MODEL, and each option one value.")
        host.settings = configuration.resolve(flags, host.disabled)
        if not host.settings[OWN].model:
            raise click.UsageError(f"Name a model, as in: {context.command_path} HuggingFaceTB/SmolLM2-360M-Instruct")
        return host.settings[OWN]

    @click.command(params=options(), context_settings={"allow_extra_args": True})
    @click.argument("model", required=False)
    def serve(**flags: Any) -> None:
        """Serve MODEL, a Hugging Face id or a folder.

        Each option is also a variable and a key of heddle.toml: --max-context, HEDDLE_MAX_CONTEXT, max_context.
        """
        _run(server.serve(settings_for_model(flags), host))

    @click.command(params=options(checking.FLAGS), context_settings={"allow_extra_args": True})
    @click.argument("model", required=False)
    def check(**flags: Any) -> None:
        """Compare this machine's kernels with plain PyTorch on MODEL, and time them."""
        _run(checking.check(settings_for_model(flags)))

    @click.command(params=options())
    def plugins(**flags: Any) -> None:
        """List the plugins, and what each adds."""
        host.settings = configuration.resolve(flags, host.disabled)
        click.echo("\n".join(_listing(host, configuration)))

    claims = [(OWN, "serve", serve), (OWN, "check", check), (OWN, "plugins", plugins)]
    for owner, commands in host.ask("commands"):
        with blaming(owner, "give its commands"):
            claims += [(owner, command.name, command) for command in commands]
    group = click.Group("heddle", claim("the command", claims), help="A fast, small server for language models.")
    return click.version_option(package_name="heddle")(group)


def _run(work: Coroutine[Any, Any, None]) -> NoReturn:
    status = 0
    with logging_to_stderr():
        try:
            uvloop.new_event_loop().run_until_complete(work)
        except StartError as error:
            status, message = 1, f"Error: {error}"
    if status:
        click.echo(message, err=True)
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for any thread that is still downloading


def _listing(host: Host, configuration: Configuration) -> list[str]:
    routes, templates, commands = (dict(host.ask(hook)) for hook in ("routes", "templates", "commands"))
    lines = []
    for plugin in host.found:
        name = plugin.name
        if name in host.disabled:
            lines.append(f"{name} ({plugin.source}): disabled")
            continue
        lines.append(f"{name} ({plugin.source})" + ("" if host.is_active(name) else ": inactive until it is set up"))
        additions = {
            "routes": [f"{r.method} {r.template}{' (public)' * r.public}" for r in routes.get(name, [])],
            "templates": templates.get(name, []),
            "commands": [command.name for command in commands.get(name, [])],
            "settings": [setting.flag for setting in configuration.settings.values() if setting.owner == name],
            "hooks": host.hooks_of(name),
        }
        lines += [f"  {kind + ':':<11}{', '.join(items)}" for kind, items in additions.items() if items]
    return lines
