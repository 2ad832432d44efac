"""A parameter that is packed for Heddle's kernels, and the torch functions by which models multiply with one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from heddle.core.backends.base import Matrix
from heddle.core.backends.transformers.placeholder import Placeholder
from heddle.core.backends.transformers.products import SharedProducts


class LoadedMatrix:
    """A matrix, or a stack of `count`, which all views of a parameter share."""

    def __init__(self, products: SharedProducts, matrix: Matrix, outputs: int, inputs: int, count: int | None) -> None:
        self.products = products
        self.matrix = matrix
        self.outputs = outputs
        self.inputs = inputs
        self.count = count
        self.factor = 1.0  # by which the model has scaled it since it was packed
        self.unpacked: torch.Tensor | None = None

    @property
    def parameters(self) -> int:
        return self.outputs * self.inputs * (self.count or 1)

    def multiply(self, x: torch.Tensor, choices: torch.Tensor | None = None) -> torch.Tensor:
        rows = self.products.multiply(x.reshape(-1, self.inputs), self.matrix, choices)
        rows = rows if self.factor == 1 else rows * self.factor
        return rows.view(*x.shape[:-1], self.outputs).to(x.dtype)

    def floats(self) -> torch.Tensor:
        """The product with an identity matrix. It is kept, since a model that asks once asks at every step."""
        if self.unpacked is None:
            kernels = self.products.kernels
            identity = torch.eye(self.inputs, dtype=kernels.dtype, device=kernels.device)
            each_matrix = torch.arange(self.count or 0, device=kernels.device)[:, None].repeat(1, self.inputs)
            choices: Sequence[torch.Tensor | None] = list(each_matrix) if self.count else [None]
            matrices = [kernels.multiply(identity, self.matrix, each).T for each in choices]
            self.unpacked = (torch.stack(matrices) if self.count else matrices[0].contiguous()).to(kernels.dtype)
        return self.unpacked if self.factor == 1 else self.unpacked * self.factor


class PackedWeight(Placeholder):
    """It has the shape [outputs, inputs], or the reverse if it is `transposed`, after any axis of a stack."""

    loaded: LoadedMatrix
    transposed: bool
    choices: torch.Tensor | None  # if the stack was indexed: by one number, or by a row of them

    @classmethod
    def of(cls, loaded: LoadedMatrix, transposed: bool, choices: torch.Tensor | None = None) -> "PackedWeight":
        stacked = choices.shape if choices is not None else [loaded.count] if loaded.count else []
        sides = (loaded.inputs, loaded.outputs) if transposed else (loaded.outputs, loaded.inputs)
        weight = cls.shaped((*stacked, *sides), loaded.products.kernels.dtype, loaded.products.kernels.device)
        weight.loaded = loaded
        weight.transposed = transposed
        weight.choices = choices
        return weight

    def floats(self) -> torch.Tensor:
        floats = self.loaded.floats() if self.choices is None else self.loaded.floats()[self.choices]
        return floats.mT if self.transposed else floats

    def times(self, x: torch.Tensor) -> torch.Tensor:
        """For one matrix."""
        if self.choices is None:
            return self.loaded.multiply(x)
        return self.loaded.multiply(x, self.choices.expand(x.numel() // self.loaded.inputs))


class GroupedWeight(PackedWeight):
    """The blocks of a block-diagonal matrix, one below the other. The model views them as the stack that they are."""

    @classmethod
    def of_stack(cls, stack: PackedWeight) -> "GroupedWeight":
        groups, outputs, inputs = stack.shape
        weight = cls.shaped((groups * outputs, inputs), stack.dtype, stack.device)
        weight.loaded = stack.loaded
        weight.transposed = False
        weight.choices = None
        return weight

    def floats(self) -> torch.Tensor:
        return self.loaded.floats().flatten(0, 1)


@GroupedWeight.handles(torch.Tensor.view, torch.Tensor.reshape)
def _as_stack(weight: GroupedWeight, *shape: Any) -> Any:
    stack = PackedWeight.of(weight.loaded, transposed=False)
    return stack if torch.empty(weight.shape, device="meta").view(*shape).shape == stack.shape else NotImplemented


def _is_matrix(weight: Any, transposed: bool) -> bool:
    if not isinstance(weight, PackedWeight) or weight.transposed != transposed:
        return False
    return not weight.loaded.count or (weight.choices is not None and weight.choices.ndim == 0)


@PackedWeight.handles(functional.linear)
def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    if not _is_matrix(weight, transposed=False):
        return NotImplemented
    product = weight.times(input)
    return product if bias is None else product.add_(bias)


@PackedWeight.handles(torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
def _matmul(x: torch.Tensor, weight: Any) -> Any:
    return weight.times(x) if _is_matrix(weight, transposed=True) else NotImplemented


@PackedWeight.handles(torch.addmm)
def _addmm(bias: torch.Tensor, x: torch.Tensor, weight: Any, **factors: float) -> Any:
    return weight.times(x).add_(bias) if _is_matrix(weight, transposed=True) and not factors else NotImplemented


@PackedWeight.handles(torch.Tensor.t, torch.Tensor.T.__get__)  # type: ignore[attr-defined]
def _transpose(weight: PackedWeight) -> Any:
    return PackedWeight.of(weight.loaded, not weight.transposed, weight.choices) if weight.ndim == 2 else NotImplemented


@PackedWeight.handles(torch.Tensor.transpose, torch.transpose)
def _swap_axes(weight: PackedWeight, dim0: int, dim1: int) -> Any:
    if not weight.are_matrix_axes(dim0, dim1):
        return NotImplemented
    return PackedWeight.of(weight.loaded, not weight.transposed, weight.choices)


@PackedWeight.handles(torch.Tensor.div_)
def _divide(weight: Any, divisor: Any) -> Any:
    """RWKV does so before its first pass."""
    if not isinstance(divisor, int | float) or weight.choices is not None:
        return NotImplemented
    weight.loaded.factor /= divisor
    return weight


@PackedWeight.handles(torch.equal)
def _equal(one: Any, other: Any) -> Any:
    """transformers asks before it ties two tables."""
    if isinstance(one, PackedWeight) and isinstance(other, PackedWeight):
        return one.loaded is other.loaded
    return NotImplemented


@PackedWeight.handles(functional.embedding)
def _embedding(ids: torch.Tensor, weight: Any, max_norm: float | None = None, **for_training: Any) -> Any:
    if not _is_matrix(weight, transposed=False) or weight.loaded.count or weight.loaded.factor != 1 or max_norm:
        return NotImplemented
    kernels = weight.loaded.products.kernels
    return kernels.look_up(ids.flatten(), weight.loaded.matrix).view(*ids.shape, -1).to(kernels.dtype)


@PackedWeight.handles(torch.Tensor.__getitem__)
def _choose(stack: Any, index: Any) -> Any:
    if not isinstance(stack, PackedWeight) or not stack.loaded.count or stack.choices is not None:
        return NotImplemented
    if isinstance(index, int):
        index = torch.tensor(index % stack.loaded.count, device=stack.device)
    if not isinstance(index, torch.Tensor) or index.ndim > 1 or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return PackedWeight.of(stack.loaded, stack.transposed, index)


@PackedWeight.handles(torch.bmm)
def _multiply_by_experts(left: Any, right: Any) -> Any:
    """Either each row has chosen an expert, or each expert gets every row, which is zeros if it is not for that one."""
    on_left = isinstance(left, PackedWeight)
    stack, x = (left, right.mT) if on_left else (right, left)
    if not isinstance(stack, PackedWeight) or stack.transposed == on_left:
        return NotImplemented
    loaded = stack.loaded
    if stack.choices is not None:
        product = loaded.multiply(x, stack.choices.repeat_interleave(x.shape[1]))
    else:
        experts, rows = x.any(2).nonzero(as_tuple=True)
        product = x.new_zeros(*x.shape[:2], loaded.outputs)
        product[experts, rows] = loaded.multiply(x[experts, rows], experts)
    return product.mT if on_left else product
