"""The small things that are derived from a model's files, kept in the user's cache: a folder for each.

An entry is named by a hash of all that it was made from, the code included, so it is never stale. One that is damaged
counts as missing. The least recently used give way when there are too many.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import platformdirs

from heddle.core.errors import StartError, one_line
from heddle.core.machine import sources_digest

MAX_BYTES = 2**30
MAX_ENTRIES = 256

_CHECKSUM = ".checksum"
_LIBRARIES = "gguf", "sentencepiece", "tokenizers", "torch", "transformers"

Fill = Callable[[Path], None]  # writes an entry's files into an empty folder
Stamp = tuple[str, str, int, int, int]  # a file's name, resolved path, size, mtime and ctime


def stamps_of(files: Iterable[Path]) -> list[Stamp]:
    """Of those that exist. Hashing would take too long. A replaced file may keep its mtime, but not its ctime."""
    stamps = []
    for file in files:
        with suppress(OSError):
            status = file.stat()
            stamps.append((file.name, str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps


def key_of(*inputs: object) -> str:
    """The `repr` of the inputs has to tell all that the entry depends on, beside Heddle's core and its libraries."""
    return hashlib.sha256(repr([_code_identity(), inputs]).encode()).hexdigest()[:16]


def find(key: str) -> Path | None:
    folder = _root() / key
    return folder if use(folder) else None


def use(folder: Path) -> bool:
    """Whether the folder is a whole entry, which then counts as the most recently used."""
    if not _is_whole(folder):
        return False
    with suppress(OSError):
        os.utime(folder)
    return True


def is_writable() -> bool:
    with suppress(OSError):
        _root().mkdir(parents=True, exist_ok=True)
    return os.access(_root(), os.W_OK)


def store(key: str, fill: Fill) -> None:
    """Does nothing if the cache is full or read-only. An entry gets its name last, so no start sees half of one."""
    folder = _root() / key
    with suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            made = Path(staging, "entry")
            made.mkdir(mode=0o700)
            fill(made)
            (made / _CHECKSUM).write_bytes(_checksum(made))
            if folder.exists() and not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
            made.rename(folder)  # fails if another start has made the entry meanwhile
        with held(folder):
            _evict()


def folder_of(key: str, fill: Fill) -> Path:
    """The entry, which is made if need be. If the cache cannot take it, a temporary folder serves instead."""
    if folder := find(key):
        return folder
    try:
        made = _temporary(fill)
    except OSError as error:
        raise StartError(f"This model needs a temporary folder ({one_line(error)}): set TMPDIR.") from None

    def copy(entry: Path) -> None:
        shutil.copytree(made, entry, symlinks=True, dirs_exist_ok=True)

    store(key, copy)
    if folder := find(key):
        shutil.rmtree(made)
    return folder or made


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keeps any process from evicting the folder, if it is an entry."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context((folder / _CHECKSUM).open("rb")), fcntl.LOCK_SH)
        yield


def _root() -> Path:
    return platformdirs.user_cache_path("heddle") / "models"


@functools.cache
def _code_identity() -> list[str]:
    return [sources_digest(), *map(version, _LIBRARIES)]


def _temporary(fill: Fill) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="heddle-"))
    try:
        fill(folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    return False


def _checksum(folder: Path) -> bytes:
    """Of the files that were written, and of where the links lead."""
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*")):
        if file.is_symlink():
            digest.update(bytes(file.readlink()))
        elif file.is_file() and file.name != _CHECKSUM:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.digest()


def _evict() -> None:
    entries = []
    for folder in _root().iterdir():
        with suppress(OSError):  # another start may be evicting it
            size = sum(file.lstat().st_size for file in folder.iterdir())
            entries.append((folder.stat().st_mtime_ns, size, folder))
    total = 0
    for count, (_, size, folder) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if count > MAX_ENTRIES or total > MAX_BYTES:
            _remove_unless_held(folder)


def _remove_unless_held(folder: Path) -> None:
    with suppress(OSError), (folder / _CHECKSUM).open("ab") as checksum:
        fcntl.flock(checksum, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
