"""A strict reader of safetensors checkpoints: a missing, misshapen or unused tensor is an error."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from heddle.core.errors import StartError, one_line


class Cut(msgspec.Struct, frozen=True):
    """An axis of `count` pieces, each `width` wide, of which a rank takes some."""

    count: int
    taken: range
    width: int = 1


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *axes: int | Cut) -> torch.Tensor:
        """A rank's part of a tensor. Each may be taken once."""

    def finish(self) -> None:
        """All that the model needs has been taken."""


def extent_of(axes: tuple[int | Cut, ...]) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """A tensor's whole shape, and the part that is taken."""
    cuts = [axis if isinstance(axis, Cut) else Cut(axis, range(axis)) for axis in axes]
    part = tuple(slice(cut.taken.start * cut.width, cut.taken.stop * cut.width) for cut in cuts)
    return tuple(cut.count * cut.width for cut in cuts), part


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    def __init__(
        self, folder: Path, on_progress: Callable[[float], None] = lambda share: None, whole: bool = True
    ) -> None:
        """Unless the `whole` of it is to be used, tensors may be left over."""
        self._folder, self._on_progress, self._whole = folder, on_progress, whole
        self._unread = {name: file for file in _files(folder) for name in _open(file).keys()}  # noqa: SIM118
        self._count = len(self._unread)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *axes: int | Cut) -> torch.Tensor:
        """A view of the file, mapped anew for each tensor: only what is used is read, and it leaves with the view."""
        shape, part = extent_of(axes)
        if (file := self._unread.pop(name, None)) is None:
            raise StartError(f"The checkpoint in {self._folder} lacks the tensor {name}, which config.json calls for.")
        tensor = _open(file).get_tensor(name)
        if tensor.shape != shape:
            raise StartError(f"{name} in {file} has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartError(f"{name} in {file} is {tensor.dtype}, and only bfloat16, float16 and float32 are served.")
        self._on_progress(1 - len(self._unread) / self._count)
        return tensor[part]

    def finish(self) -> None:
        # Old checkpoints store the rotary frequencies, which follow from the config.
        if self._whole and (unused := [name for name in self._unread if not name.endswith("rotary_emb.inv_freq")]):
            raise StartError(
                f"The checkpoint in {self._folder} has {len(unused)} tensors that config.json has no place for, "
                f"such as {unused[0]}."
            )


def _files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartError(f"{folder} has neither {single.name} nor {index.name}, and only safetensors are served.")
    try:
        shards = msgspec.json.decode(index.read_text("utf-8-sig"), type=_Index).weight_map.values()
    except (OSError, ValueError) as error:
        raise StartError(f"{index} cannot be read: {one_line(error)}.") from None
    return [folder / name for name in sorted(set(shards))]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartError(f"{file} is missing, cut off or damaged ({one_line(error)}): download it again.") from None
