"""Copies a hub file's header into a sparse file of the same size, which then reads as GGUF with weights of zero."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from heddle.core.errors import StartError
from heddle.core.weights.formats.gguf.header import Header, read_header

FIRST_BYTES = 2**18  # a header does not state its length, so each request asks for as much as all before it
MAX_HEADER_BYTES = 2**26  # those with the largest vocabularies have about a quarter of this

ReadRange = Callable[[int, int], bytes]


def copy_header(read: ReadRange, size: int, file: Path) -> None:
    """RoPE's factors come too, since they are tensors that go into the config."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb", buffering=0) as stream:
        stream.truncate(size)
        header = None
        while not header:
            start = stream.tell()
            if start >= min(size, MAX_HEADER_BYTES):
                read_header(file)  # which names the damage
                raise StartError(f"The header of {file} has no end.")
            stream.write(read(start, min(size, max(FIRST_BYTES, 2 * start))))
            header = _header_within(file, stream.tell())
        for name, info in header.tensors.items():
            if name.startswith("rope_"):
                stream.seek(info.start)
                stream.write(read(info.start, info.start + info.size))


def _header_within(file: Path, length: int) -> Header | None:
    """The zeros after a part of a header may well parse as its rest."""
    with suppress(StartError):
        if (header := read_header(file)).size <= length:
            return header
    return None
