"""Parses a GGUF file's header. The gguf package makes arrays of each token, which takes every rank ten seconds."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from heddle.core.weights.files import unreadable

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    start: int
    size: int


class Header:
    """Its `facts` leave arrays out."""

    def __init__(self, file: Path) -> None:
        try:
            with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as self._data:
                self._parse()
        except (OSError, ValueError, LookupError, ArithmeticError, struct.error, RecursionError) as error:
            raise unreadable(file, error) from None

    def _parse(self) -> None:
        self._at = 0
        magic, version, tensors, facts = self._take("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is not GGUF of version 2 or 3")
        self.facts: dict[str, Any] = {self._value(_STRING): self._value(*self._take("I")) for _ in range(facts)}
        table: list[Any] = [
            (self._value(_STRING), self._take(f"{self._take('I')[0]}Q")[::-1], *self._take("IQ"))
            for _ in range(tensors)
        ]
        first, self.entries = self._at + -self._at % self.facts.get("general.alignment", 32), []
        for name, shape, number, offset in table:
            weights, octets = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
            self.entries.append(entry := Entry(name, shape, kind, first + offset, math.prod(shape) // weights * octets))
            if entry.start + entry.size > len(self._data):
                raise ValueError(f"it ends before {name} does")

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._take(f"{self._take('Q')[0]}s")[0].decode(errors="replace")
        if kind != _ARRAY:
            return self._take(_NUMBERS[kind])[0]
        kind, count = self._take("IQ")
        for _ in range(0 if kind in _NUMBERS else count):
            self._value(kind)
        self._at += count * struct.calcsize(_NUMBERS.get(kind, ""))
        return None
