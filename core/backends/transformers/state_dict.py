"""A checkpoint as the state dict that transformers loads, whose tensors are read one at a time."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from heddle.core.backends.transformers.stored import StoredWeight, could_be_packed, stored
from heddle.core.errors import StartError
from heddle.core.weights.checkpoint import Checkpoint
from heddle.core.weights.grouped import Weight

_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>gate_up|gate|up|down)_proj\.weight")


class ExpertStacks(NamedTuple):
    """How the model holds its experts."""

    transposed: bool  # with their inputs first
    joins: bool  # whether separate experts are to be joined for it. For most models, transformers does that


class _Unread:
    """transformers reads a tensor of a checkpoint by slicing it."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        self._read = read

    def __getitem__(self, whole: Any) -> torch.Tensor:
        return self._read()


def state_dict(checkpoint: Checkpoint, dtype: torch.dtype, stacks: ExpertStacks) -> dict[str, Any]:
    """A quantized stack of experts comes from the checkpoint as a matrix for each expert, and is stacked again."""
    tensors = {name: _Unread(functools.partial(_read, checkpoint, name, dtype)) for name in checkpoint}
    layers: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for found in filter(None, map(_EXPERT.fullmatch, tensors)):
        layers[found["experts"]][found["matrix"]][int(found["index"])] = found[0]
    for experts, names in layers.items():
        if "gate_up" not in names and not stacks.joins:
            continue
        gate_up = ["gate_up"] if "gate_up" in names else ["gate", "up"]
        for stack, matrices in ("gate_up", gate_up), ("down", ["down"]):
            count = max(len(names[matrix]) for matrix in matrices)
            parts = [[f"{experts}.{index}.{matrix}_proj.weight" for matrix in matrices] for index in range(count)]
            if parts:
                read = functools.partial(_read_stack, checkpoint, parts, dtype, stacks.transposed)
                tensors[f"{experts}.{stack}_proj"] = _Unread(read)
        for name in (name for by_index in names.values() for name in by_index.values()):
            del tensors[name]
    return tensors


def _read(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> torch.Tensor:
    weight = _take(checkpoint, name)
    if isinstance(weight, torch.Tensor) and not (could_be_packed(weight.shape) and weight.is_floating_point()):
        return weight
    return stored(weight, dtype)


def _read_stack(checkpoint: Checkpoint, names: list[list[str]], dtype: torch.dtype, transposed: bool) -> torch.Tensor:
    matrices = [[_take(checkpoint, name) for name in parts] for parts in names]
    return StoredWeight.of(matrices, True, dtype, transposed)


def _take(checkpoint: Checkpoint, name: str) -> Weight:
    """transformers would take codes for the weights themselves."""
    weight = checkpoint.take_whole(name)
    if isinstance(weight, torch.Tensor) and weight.element_size() == 1 and name.endswith(("weight", "_proj")):
        raise StartError(f"{name} is {weight.dtype}, and the checkpoint has no scales for it in a form that is served.")
    return weight
