"""Finds and imports plugins: those that packages declare, and single files."""

import functools
import importlib.metadata
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from msgspec import Struct

from heddle.core.errors import StartError, one_line, suggestion


class Found(Struct, frozen=True):
    name: str
    source: str
    load: Callable[[], Any]


def find_plugins(files: list[Path], disabled: list[str]) -> list[Found]:
    """Disabled ones too. None is imported yet."""
    found = [
        Found(entry.name, f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value, entry.load)
        for entry in sorted(importlib.metadata.entry_points(group="heddle"), key=lambda entry: entry.name)
    ]
    for file in dict.fromkeys(file.resolve() for file in files):
        found.append(Found(file.stem, str(file), functools.partial(_import_file, file)))
    names = [plugin.name for plugin in found]
    for name in disabled:
        if name not in names:
            raise StartError(f"There is no plugin {name!r} to disable{suggestion(name, names)}.")
    return found


@contextmanager
def blaming(name: str, doing: str) -> Iterator[None]:
    """Turns whatever a plugin raises at the start into one sentence that names it."""
    try:
        yield
    except StartError:
        raise
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if place.filename.startswith("<") else f" at {place.filename}:{place.lineno}"
        raise StartError(
            f"The plugin {name} failed to {doing} ({type(error).__name__}: {one_line(error)}{where}): "
            f"mend it, or add --disable-plugin {name}."
        ) from None


def _import_file(file: Path) -> Any:
    loader = SourceFileLoader(f"heddle_plugin_{file.stem}", str(file))
    spec = spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = module_from_spec(spec)
    loader.exec_module(module)
    return module
