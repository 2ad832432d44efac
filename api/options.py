"""Makes command-line options from a struct of settings."""

import re
from typing import Any

import click
import msgspec
from msgspec import inspect

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


class Size(int):
    """Bytes, written as a number with a unit. K, KB and KiB all mean 1024."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])i?)?b?", str(value).strip().lower())
        if not match or float(match[1]) * _UNITS[match[2] or ""] < 2**10:
            raise ValueError(f"Expected a size with its unit, such as 512MiB or 8G, got {value!r}")
        return cls(float(match[1]) * _UNITS[match[2] or ""])


def convert(value: Any, kind: Any) -> Any:
    return msgspec.convert(value, kind, strict=False, dec_hook=lambda custom, text: custom.parse(text))


class _Checked(click.ParamType):
    def __init__(self, kind: Any, name: str) -> None:
        self._kind, self.name = kind, name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return convert(value, self._kind)
        except msgspec.ValidationError as error:
            self.fail(str(error).replace("`", "").replace(" | null", ""), param, ctx)


def options_of(settings: type[msgspec.Struct]) -> list[click.Option]:
    options = []
    for field in msgspec.structs.fields(settings):
        kind, description = _unwrap(inspect.type_info(field.type))
        form: dict[str, Any]
        if isinstance(kind, inspect.BoolType):
            form = {"is_flag": True}
        elif isinstance(kind, inspect.ListType):
            form = {"multiple": True}
        elif isinstance(kind, inspect.LiteralType):
            form = {"type": click.Choice(kind.values), "default": field.default}
        else:
            name = getattr(kind, "cls", type(kind)).__name__.removesuffix("Type").replace("Str", "text")
            form = {"type": _Checked(field.type, name), "default": field.default}
        flag, variable = f"--{field.name.replace('_', '-')}", f"HEDDLE_{field.name.upper()}"
        options.append(click.Option([flag], envvar=variable, help=description, show_default=True, **form))
    return options


def _unwrap(kind: inspect.Type) -> tuple[inspect.Type, str]:
    """The type without its None, and its description."""
    if isinstance(kind, inspect.Metadata):
        return _unwrap(kind.type)[0], (kind.extra_json_schema or {}).get("description", "")
    if isinstance(kind, inspect.UnionType):
        return _unwrap(next(member for member in kind.types if not isinstance(member, inspect.NoneType)))
    return kind, ""
