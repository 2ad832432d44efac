"""Follows a schema's `$ref`s within the schema. Nothing is ever fetched."""

import itertools
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT_URI = "https://schema.invalid/"  # a base against which relative `$id`s resolve
_DATA_KEYWORDS = ("const", "default", "enum", "examples")


def child(pointer: str, key: str | int) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


class References:
    """Places are JSON pointers that begin with `#`."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._places = {_ROOT_URI: "#"}  # of each `$id` and `$anchor`, by URI
        self._bases: dict[str, str] = {}  # the URI of each schema that has an `$id`, by place
        self._is_indexed = False

    def follow(self, reference: str, place: str) -> tuple[str, Any] | None:
        """The place and the value that a reference at `place` leads to."""
        try:
            if not self._is_indexed:
                self._is_indexed = True
                self._index(self._root, "#", _ROOT_URI)
            return self._target(reference, place)
        except ValueError:  # not a URI
            return None

    def _target(self, reference: str, place: str) -> tuple[str, Any] | None:
        around = list(itertools.accumulate(place.split("/"), "{}/{}".format))
        base = next((self._bases[outer] for outer in reversed(around) if outer in self._bases), _ROOT_URI)
        uri, fragment = _resolved(base, reference)
        if fragment and not fragment.startswith("/"):
            uri, fragment = f"{uri}#{fragment}", ""
        roots = [self._places[uri]] if uri in self._places else []
        if reference.startswith(("#/$defs/", "#/definitions/")):
            roots += reversed(around)  # tool builders nest a whole schema, and leave its references as they were
        return next(filter(None, (self._at(root + unquote(fragment)) for root in roots)), None)

    def _at(self, place: str) -> tuple[str, Any] | None:
        value: Any = self._root
        for step in place.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(value, dict) and key in value:
                value = value[key]
            elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
            else:
                return None
        return place, value

    def _index(self, value: Any, place: str, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                base, anchor = _resolved(base, name)
                self._places.setdefault(f"{base}#{anchor}" if anchor else base, place)
                self._bases[place] = base
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(anchor_name := value.get(keyword), str):
                    self._places.setdefault(f"{base}#{anchor_name}", place)
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(inner, dict | list) and key not in _DATA_KEYWORDS:
                self._index(inner, child(place, key), base)


def _resolved(base: str, reference: str) -> tuple[str, str]:
    """The URI and the fragment. `urljoin` would lose a base such as `urn:...`."""
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri) if uri else base, fragment
