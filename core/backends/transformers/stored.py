"""A checkpoint's matrix on its way through transformers' conversions, which stack and join it without a copy."""

from collections.abc import Sequence
from typing import Any

import torch

from heddle.core.backends.transformers.placeholder import Placeholder
from heddle.core.weights.grouped import Weight, dequantized

MIN_PACKED_SIDE = 32  # the kernels pad a matrix to this

Parts = list[Weight]  # one matrix, as runs of its rows


class StoredWeight(Placeholder):
    """One matrix, or a stack of them, in the file's own format."""

    matrices: list[Parts]
    transposed: bool  # whether the tensor's rows are the matrices' columns

    @classmethod
    def of(cls, matrices: list[Parts], is_stack: bool, dtype: torch.dtype, transposed: bool = False) -> "StoredWeight":
        first = matrices[0]
        shape = sum(part.shape[0] for part in first), first[0].shape[1]
        shape = shape[::-1] if transposed else shape
        weight = cls.shaped((len(matrices), *shape) if is_stack else shape, dtype, torch.device("cpu"))
        weight.matrices = matrices
        weight.transposed = transposed
        return weight

    def floats(self) -> torch.Tensor:
        parts = [dequantized(part).to(self.dtype) for matrix in self.matrices for part in matrix]
        return torch.cat(parts).view(self.mT.shape).mT if self.transposed else torch.cat(parts).view(self.shape)

    def to_pack(self, transposed: bool) -> list[Parts]:
        """For a parameter that is `transposed`, or is not. A quantized matrix cannot be turned, and is dequantized."""
        if transposed == self.transposed:
            return self.matrices
        return [[_joined([dequantized(part) for part in matrix]).T] for matrix in self.matrices]


def could_be_packed(shape: torch.Size) -> bool:
    return len(shape) in (2, 3) and min(shape[-2:]) >= MIN_PACKED_SIDE


def stored(weight: Weight, dtype: torch.dtype) -> StoredWeight:
    if isinstance(weight, StoredWeight):
        return weight
    if not isinstance(weight, torch.Tensor):
        return StoredWeight.of([[weight]], False, dtype)
    is_stack = weight.ndim == 3
    return StoredWeight.of([[each] for each in weight.detach()] if is_stack else [[weight.detach()]], is_stack, dtype)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _are_stored(tensors: Sequence[Any]) -> bool:
    return all(isinstance(each, StoredWeight) and not each.transposed for each in tensors)


@StoredWeight.handles(torch.Tensor.mT.__get__)  # type: ignore[attr-defined]
def _transposed(weight: StoredWeight) -> StoredWeight:
    return StoredWeight.of(weight.matrices, weight.ndim == 3, weight.dtype, not weight.transposed)


@StoredWeight.handles(torch.Tensor.transpose, torch.transpose)
def _swap_axes(weight: StoredWeight, dim0: int, dim1: int) -> Any:
    return weight.mT if weight.are_matrix_axes(dim0, dim1) else NotImplemented


@StoredWeight.handles(torch.stack)
def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if dim or not _are_stored(tensors) or any(each.ndim != 2 or each.shape != first.shape for each in tensors):
        return NotImplemented
    if len({len(each.matrices[0]) for each in tensors}) > 1:
        return NotImplemented
    return StoredWeight.of([each.matrices[0] for each in tensors], True, first.dtype)


@StoredWeight.handles(torch.cat)
def _concatenate(tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if not _are_stored(tensors) or dim % first.ndim != first.ndim - 2:
        return NotImplemented
    if len({(*each.shape[:-2], each.shape[-1]) for each in tensors}) > 1:
        return NotImplemented
    by_matrix = zip(*(each.matrices for each in tensors), strict=True)
    matrices = [[part for parts in joined for part in parts] for joined in by_matrix]
    return StoredWeight.of(matrices, first.ndim == 3, first.dtype)
