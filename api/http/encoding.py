"""Writes replies as JSON: at once, or in pieces where they hold long lists."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Item = TypeVar("Item")

BATCH = 16  # items of a lazy list that exist at a time

_HOLE = b"\0"  # stands for a lazy list. JSON never has this byte
# JSON allows these raw, but some clients split lines at them.
_LINE_BREAKS = {letter.encode(): f"\\u{ord(letter):04x}".encode() for letter in "\x85\u2028\u2029"}


class _LazyList(Sequence[T]):
    def __init__(self, function: Callable[[Any], T], items: Sequence[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyList(self._function, self._items[index])
        return self._function(self._items[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._items)


def lazily(function: Callable[[Item], T], items: Sequence[Item]) -> Sequence[T]:
    """A reply's list. A long one is built only as the client reads it, on a thread, and is never in memory whole."""
    return _LazyList(function, items) if len(items) > BATCH else [function(item) for item in items]


def to_json(value: Any) -> bytes:
    return b"".join(json_pieces(value))


def json_pieces(value: Any, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """There is one piece unless the value holds a sequence that is no list or tuple."""
    data, lazy_lists = _with_holes(value)
    if not lazy_lists:
        return iter([before + data + after])
    return itertools.chain([before], _filled(data, lazy_lists), [after])


def _with_holes(value: Any) -> tuple[bytes, list[Sequence[Any]]]:
    lazy_lists = []

    def leave_hole(unknown: object) -> msgspec.Raw:
        if not isinstance(unknown, Sequence):
            raise TypeError(f"{type(unknown).__name__} cannot be written as JSON")
        lazy_lists.append(unknown)
        return msgspec.Raw(_HOLE)

    data = msgspec.json.encode(value, enc_hook=leave_hole)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data, lazy_lists


def _filled(data: bytes, lazy_lists: list[Sequence[Any]]) -> Iterator[bytes]:
    first, *rests = data.split(_HOLE)
    yield first
    for lazy_list, rest in zip(lazy_lists, rests, strict=True):
        items = iter(lazy_list)
        separator = b""
        yield b"["
        while batch := list(itertools.islice(items, BATCH)):
            array, inner_lists = _with_holes(batch)
            yield from _filled(separator + array[1:-1], inner_lists)
            separator = b","
        yield b"]" + rest
