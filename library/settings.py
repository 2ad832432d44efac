"""From the keywords of `Engine(...)` to the engine that they describe. No variable and no heddle.toml is read."""

import os
from collections.abc import Mapping
from typing import Any

from heddle.api.config.settings import EngineSettings, Settings
from heddle.api.config.sources import Configuration
from heddle.api.engine.engine import AsyncEngine
from heddle.api.extensions.discovery import BUILT_IN
from heddle.api.extensions.manager import load_plugins
from heddle.core.errors import StartError, suggestion
from heddle.scheduler.multihost.cluster import Cluster


def engine_for(keywords: dict[str, Any]) -> AsyncEngine:
    flags = {name: _as_flag(value) for name, value in keywords.items()}
    plugins = load_plugins(flags, None, {})
    # The plugins' other hooks are all about serving, so only those that offer templates are set up.
    structs = {name: struct for name, struct in plugins.ask("settings") if "templates" in plugins.hooks_of(name)}
    configuration = Configuration({BUILT_IN: EngineSettings, **structs}, None, {})
    _check_names(flags, configuration)
    plugins.settings = configuration.resolve(flags, plugins.disabled)
    settings: EngineSettings = plugins.settings[BUILT_IN]
    if not settings.model:
        raise StartError('Name a model, as in: Engine("HuggingFaceTB/SmolLM2-360M-Instruct")')
    return AsyncEngine(settings, Cluster(settings.ranks or 1), plugins.template_catalog())


def _as_flag(value: Any) -> Any:
    """Paths become text, NumPy's values become Python's, and a dict becomes a list of NAME=MODEL."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return [f"{name}={model}" for name, model in value.items()]
    if isinstance(value, list | tuple):
        return [_as_flag(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_names(flags: dict[str, Any], configuration: Configuration) -> None:
    for name in flags:
        if name not in configuration.settings:
            if name in Settings.__struct_fields__:
                raise StartError(f"{name} is a setting of `heddle serve`, which the library has no use for.")
            raise StartError(f"Engine has no setting {name}{suggestion(name, configuration.settings)}.")
