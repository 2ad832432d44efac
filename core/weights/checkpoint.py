"""A strict reader of checkpoints: a missing, misshapen or unused tensor is an error."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from heddle.core.errors import StartError, one_line
from heddle.core.models.config import ModelConfig
from heddle.core.weights import names
from heddle.core.weights.files import Tensors, read_json, weight_files
from heddle.core.weights.formats import gguf, meta, packed
from heddle.core.weights.formats.containers import open_tensors
from heddle.core.weights.grouped import Weight
from heddle.core.weights.source import Axis, extent_of

FLOATS = torch.bfloat16, torch.float16, torch.float32
HEADS = "pooler.", "classifier.", "pre_classifier."  # of encoders; the pooling reads what it needs of them


class Checkpoint:
    def __init__(
        self,
        tensors: Tensors,
        place: str,
        on_progress: Callable[[float], None] = lambda share: None,
        whole: bool = True,
    ) -> None:
        """Unless the `whole` of it is to be used, tensors may be left over."""
        self._unread, self._count = tensors, len(tensors)
        self._place, self._on_progress, self._whole = place, on_progress, whole

    @classmethod
    def of(cls, folder: Path, shape: ModelConfig, **options: Any) -> "Checkpoint":
        if not (files := weight_files(folder)):
            raise StartError(
                f"{folder} has no weights: no safetensors, pytorch_model.bin, consolidated.00.pth or GGUF."
            )
        if files[0].suffix == ".gguf":
            tensors = gguf.open_tensors(files, shape)
        elif files[0].suffix == ".pth":
            tensors = meta.open_tensors(files, shape)
        else:
            tensors = {name: stored for file in files for name, stored in open_tensors(file).items()}
            packed.gather(tensors, _quantization_of(folder))
        return cls(names.standardized(tensors, shape), f"The checkpoint in {files[0].parent}", **options)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def peek(self, name: str) -> Weight:
        if not (stored := self._unread.get(name)):
            raise StartError(f"{self._place} lacks the tensor {name}, which the model's config calls for.")
        try:
            return stored.read()
        except (LookupError, ValueError, RuntimeError, ZeroDivisionError) as error:
            cause = f"it lacks its {error}" if isinstance(error, KeyError) else one_line(error)
            raise StartError(f"{name} in {stored.file} cannot be read: {cause}.") from None

    def take(self, name: str, *axes: Axis) -> Weight:
        (shape, part), weight, file = extent_of(axes), self.peek(name), self._unread.pop(name).file
        if weight.shape != shape:
            raise StartError(
                f"{name} in {file} has the shape {tuple(weight.shape)}, but the model's config implies {shape}."
            )
        if isinstance(weight, torch.Tensor) and weight.dtype not in FLOATS:
            raise StartError(f"{name} in {file} is {weight.dtype}, and not bfloat16, float16 or float32.")
        self._on_progress(1 - len(self._unread) / self._count)
        return weight[part]

    def finish(self) -> None:
        if unused := [name for name in self._unread if self._whole and not self._is_idle(name)]:
            raise StartError(
                f"{self._place} has {len(unused)} tensors that the model has no place for, such as {unused[0]}."
            )

    def _is_idle(self, name: str) -> bool:
        """Some writers of GPTQ give each matrix a bias of zeros."""
        return name.startswith(HEADS) or (name.endswith(".bias") and not self._unread[name].read().any())


def _quantization_of(folder: Path) -> dict[str, Any]:
    config = read_json(file := folder / "config.json", dict[str, Any]).get("quantization_config")
    if not config and (folder / "quantize_config.json").exists():
        config = read_json(file := folder / "quantize_config.json", dict[str, Any])
    packed.check_method(config or {}, file)
    return config or {}
