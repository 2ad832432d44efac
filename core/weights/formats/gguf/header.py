"""Parses a GGUF file's header. The gguf package makes arrays of each token, which takes every rank ten seconds."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from heddle.core.weights.files import unreadable

# GGUF's value types. Those that are numbers map to their formats in `struct`.
_NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_FLOAT32 = 6
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
_MAX_LAYERS = 512  # an array of up to this many values may have one for each layer


class TensorInfo(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    ggml_type: GGMLQuantizationType
    start: int  # bytes into the file
    size: int  # bytes
    scale: float = 1.0  # of a whole NVFP4 matrix, which the file has as another tensor


class Header(NamedTuple):
    metadata: dict[str, Any]  # a vocabulary's arrays are skipped, and stand as None
    tensors: dict[str, TensorInfo]
    size: int  # bytes


def read_header(file: Path) -> Header:
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(data).header(file)
    except (OSError, ValueError, LookupError, ArithmeticError, struct.error, RecursionError) as error:
        raise unreadable(file, error) from None


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._position = 0

    def header(self, file: Path) -> Header:
        magic, version, tensor_count, metadata_count = self._unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is not GGUF of version 2 or 3")
        metadata = dict(self._metadata_entry() for _ in range(metadata_count))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        data_start = self._position + -self._position % metadata.get("general.alignment", 32)
        tensors = {}
        for name, shape, type_number, offset in entries:
            ggml_type = GGMLQuantizationType(type_number)
            block_weights, block_bytes = GGML_QUANT_SIZES[ggml_type]
            if shape and shape[-1] % block_weights:
                raise ValueError(f"the rows of {name} have {shape[-1]} weights, in blocks of {block_weights}")
            start = data_start + offset
            size = math.prod(shape) // block_weights * block_bytes
            if start + size > len(self._data):
                raise ValueError(f"it ends before {name} does")
            tensors[name] = TensorInfo(file, shape, ggml_type, start, size)
        return Header(metadata, tensors, self._position)

    def _metadata_entry(self) -> tuple[str, Any]:
        key = self._string()
        (value_type,) = self._unpack("I")
        return key, self._value(value_type)

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._string()
        (dimensions,) = self._unpack("I")
        shape = self._unpack(f"{dimensions}Q")[::-1]  # GGUF lists the innermost axis first
        type_number, offset = self._unpack("IQ")
        return name, shape, type_number, offset

    def _value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self._string()
        if value_type == _ARRAY:
            return self._array()
        (number,) = self._unpack(_NUMBER_FORMATS[value_type])
        return float(str(np.float32(number))) if value_type == _FLOAT32 else number  # 0.6, and not 0.60000002

    def _string(self) -> str:
        (length,) = self._unpack("Q")
        return self._unpack(f"{length}s")[0].decode(errors="replace")

    def _array(self) -> list[Any] | None:
        value_type, count = self._unpack("IQ")
        if count <= _MAX_LAYERS:
            return [self._value(value_type) for _ in range(count)]
        if value_type in _NUMBER_FORMATS:
            self._position += count * struct.calcsize(_NUMBER_FORMATS[value_type])
        elif value_type == _STRING:
            self._skip_strings(count)
        else:
            for _ in range(count):
                self._value(value_type)
        return None

    def _skip_strings(self, count: int) -> None:
        """A vocabulary and its merges are up to a million."""
        position = self._position
        for _ in range(count):
            position += _LENGTH.size + _LENGTH.unpack_from(self._data, position)[0]
        self._position = position

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._position)
        self._position += struct.calcsize(f"<{layout}")
        return values
