"""Which of a model's files hold its weights, and what a reader of them gives."""

import fnmatch
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from heddle.core.errors import StartError, one_line

# The first that matches counts. An index names its shards.
_USUAL = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model*.bin"),
    ("consolidated.*.pth",),
)
_FREELY_NAMED = "*.safetensors", "*.gguf", "*.pt"
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


class Stored(NamedTuple):
    file: Path
    read: Callable[[], Any]  # gives a Weight

    def then(self, change: Callable[[Any], Any]) -> "Stored":
        return Stored(self.file, lambda: change(self.read()))


Tensors = dict[str, Stored]


def choose(names: Collection[str], place: object, wanted: str | None = None) -> list[str]:
    """Among the names of a folder or a repository. `wanted` is a file's name, or a part of it such as Q4_K_M."""
    names = sorted(name for name in names if not re.search(r"(^|/)(\.|adapter_)|mmproj", name))
    bare_index = []  # its shards were never there, if the folder was made from another
    for first, *shards in () if wanted else _USUAL:
        found, more = fnmatch.filter(names, first), [name for each in shards for name in fnmatch.filter(names, each)]
        if found and (more or not shards):
            return found + more
        bare_index += found
    for pattern in _FREELY_NAMED:
        found = [name for name in fnmatch.filter(names, pattern) if _answers_to(name, wanted)]
        kinds = sorted({_SPLIT.sub("", name) for name in found})
        if len(kinds) > 1:
            raise StartError(
                f"{place} has several files of weights: name one, as in {place}/{kinds[0]}. {_list(kinds)}"
            )
        if found:  # some repositories have a file both whole and split
            whole = kinds[0] in found and not _SPLIT.search(wanted or "")
            return kinds if whole else [name for name in found if name not in kinds]
    others = [name for pattern in _FREELY_NAMED for name in fnmatch.filter(names, pattern)]
    if wanted and others:
        raise StartError(f"{place} has no file of weights for {wanted!r}. {_list(others)}")
    return bare_index[:1]


def weight_files(folder: Path) -> list[Path]:
    """Those that should be there."""
    files = [folder / name for name in choose([file.name for file in folder.iterdir()], folder)]
    if files and files[0].suffix == ".json":
        return [folder / name for name in sorted(set(read_json(files[0], _Index).weight_map.values()))]
    if files and (split := _SPLIT.search(files[0].name)):
        return [folder / _SPLIT.sub(f"-{at:05}-of-{split[1]}", files[0].name) for at in range(1, int(split[1]) + 1)]
    return files


def read_json(file: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=kind, strict=False)
    except FileNotFoundError:
        raise StartError(f"{file.parent} has no {file.name}.") from None
    except (OSError, ValueError) as error:
        raise unreadable(file, error) from None


def unreadable(file: Path, error: Exception) -> StartError:
    name = file.resolve() if file.is_symlink() and "blobs" not in file.resolve().parts else file
    if file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
        return StartError(f"{name} is only a Git LFS pointer: run `git lfs pull` in its folder.")
    return StartError(f"{name} is missing, cut off or damaged ({one_line(error)[:300]}).")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _answers_to(name: str, wanted: str | None) -> bool:
    whole = _SPLIT.sub("", name)
    return (
        not wanted
        or whole == _SPLIT.sub("", wanted)
        or bool(re.search(rf"[-._]{re.escape(wanted)}\.\w+$", whole, re.I))
    )


def _list(names: list[str]) -> str:
    return f"There are: {', '.join(names)}."
