"""Matmuls on Heddle's kernels, which sequences share although each runs its own forward pass."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from greenlet import getcurrent, greenlet

from heddle.core.backends.base import Matrix
from heddle.core.weights.grouped import Weight

T = TypeVar("T")


class Kernels(Protocol):
    """A device's kernels, called one by one on tensors. A row's result does not depend on the other rows."""

    device: torch.device
    dtype: torch.dtype  # of the model's activations
    stored: Counter[int]  # how many weights are stored in each number of bits

    def matrix(self, parts: list[Weight], count: int) -> Matrix:
        """Load a stack of `count` matrices, each of which has as many of the parts."""

    def multiply(self, x: torch.Tensor, matrix: Matrix, choices: torch.Tensor | None) -> torch.Tensor:
        """[rows, inputs] to new [rows, outputs]. For a stack, `choices` has each row's matrix."""

    def look_up(self, ids: torch.Tensor, table: Matrix) -> torch.Tensor:
        """The table's rows, as a new tensor."""

    def progress(self) -> int: ...


class _Product(NamedTuple):
    x: torch.Tensor
    matrix: Matrix
    choices: torch.Tensor | None


class _Pass(greenlet):
    """One forward pass, which pauses at each matmul."""


class SharedProducts:
    """Runs forward passes in turn, and multiplies their rows together, so that each matrix is read once for all.

    That needs nothing of a model's code, and changes no bit of a result.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._order: dict[int, int] = {}  # of the matrices' first use

    def multiply(self, x: torch.Tensor, matrix: Matrix, choices: torch.Tensor | None = None) -> torch.Tensor:
        self._order.setdefault(id(matrix), len(self._order))
        current = getcurrent()
        if isinstance(current, _Pass) and current.parent is not None:
            return current.parent.switch(_Product(x, matrix, choices))
        return self.kernels.multiply(x, matrix, choices)

    def run(self, forwards: Sequence[Callable[[], T]]) -> list[T]:
        """Passes may take different ways. Those that are behind go first, so that they meet the others again."""
        if len(forwards) == 1:
            return [forwards[0]()]
        passes = [_Pass(forward) for forward in forwards]
        states: list[Any] = [each.switch() for each in passes]  # the product that each waits for, and then its result
        while waiting := [index for index, each in enumerate(passes) if not each.dead]:
            matrix = min((states[index].matrix for index in waiting), key=lambda each: self._order[id(each)])
            sharing = [index for index in waiting if states[index].matrix is matrix]
            for index, rows in zip(sharing, self._together([states[index] for index in sharing]), strict=True):
                states[index] = passes[index].switch(rows)
        return states

    def _together(self, products: list[_Product]) -> Sequence[torch.Tensor]:
        x = torch.cat([each.x for each in products])
        choices = [each.choices for each in products if each.choices is not None]
        results = self.kernels.multiply(x, products[0].matrix, torch.cat(choices) if choices else None)
        return results.split([len(each.x) for each in products])
