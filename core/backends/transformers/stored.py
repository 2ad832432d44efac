"""A checkpoint's matrix on its way through transformers' conversions, which stack and join it without a copy."""

from collections.abc import Sequence
from typing import Any

import torch

from heddle.core.backends.transformers.placeholder import Placeholder
from heddle.core.weights.grouped import Weight, dequantized

Parts = list[Weight]  # one matrix, as runs of its rows


class StoredWeight(Placeholder):
    """One matrix, or a stack of them, in the file's own format."""

    matrices: list[Parts]

    @classmethod
    def of(cls, matrices: list[Parts], is_stack: bool, dtype: torch.dtype) -> "StoredWeight":
        first = matrices[0]
        shape = sum(part.shape[0] for part in first), first[0].shape[1]
        weight = cls.shaped((len(matrices), *shape) if is_stack else shape, dtype, torch.device("cpu"))
        weight.matrices = matrices
        return weight

    def floats(self) -> torch.Tensor:
        parts = [dequantized(part).to(self.dtype) for matrix in self.matrices for part in matrix]
        return torch.cat(parts).view(self.shape)

    def transposed_matrices(self) -> list[Parts]:
        """A quantized matrix has groups along its rows, so here it is dequantized."""
        return [[_joined([dequantized(part) for part in matrix]).T] for matrix in self.matrices]


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _are_stored(tensors: Sequence[Any]) -> bool:
    return all(isinstance(each, StoredWeight) for each in tensors)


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
