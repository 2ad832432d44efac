"""Renames, splits and reorders a checkpoint's tensors, without reading them."""

import functools
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from heddle.core.weights.files import LazyTensor, Tensors

RenameRules = dict[str, str | None]  # patterns and their replacements, applied in order; None drops the tensor


def renamed(tensors: Tensors, rules: RenameRules) -> Tensors:
    for pattern, replacement in rules.items():
        regex = re.compile(pattern)
        if replacement is None:
            tensors = {name: tensor for name, tensor in tensors.items() if not regex.search(name)}
        else:
            tensors = {regex.sub(replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def split_module(tensors: Tensors, fused: str, parts: Mapping[str, slice | torch.Tensor]) -> None:
    """Replaces each module whose name ends in `fused` by `parts`, which are some of its outputs each.

    That covers its weight, its bias and a LoRA adapter's two matrices.
    """
    size = _size_of(parts.values())
    for name in [name for name in tensors if f".{fused}." in name]:
        tensor = tensors.pop(name)
        is_shared = ".lora_A." in name  # the parts have the same inputs
        if size and not is_shared:
            tensor = _with_size(tensor, 0, size, "rows")
        tensor = read_once(tensor, len(parts))
        for part, rows in parts.items():
            tensors[name.replace(f".{fused}.", f".{part}.")] = tensor if is_shared else take_rows(tensor, rows)


def _size_of(parts: Collection[slice | torch.Tensor]) -> int | None:
    """How many rows the parts cover. It is None if one runs to the end, and so has the wrong size if the whole has."""
    ends = [rows.stop if isinstance(rows, slice) else int(rows.max()) + 1 for rows in parts]
    return None if None in ends else max(ends)


def _with_size(tensor: LazyTensor, axis: int, size: int, units: str) -> LazyTensor:
    """A part of a tensor that is too large would have the right shape, so the whole is checked as it is read."""

    def check(weight: torch.Tensor) -> torch.Tensor:
        if weight.shape[axis] != size:
            raise ValueError(f"it has the shape {tuple(weight.shape)}, but the model's config implies {size} {units}")
        return weight

    return tensor.then(check)


def read_once(tensor: LazyTensor, readers: int) -> LazyTensor:
    """Keeps the tensor until it has been read this many times, since a quantized one is unpacked at each read."""
    kept: list[Any] = []

    def read() -> Any:
        if not kept:
            kept.extend([tensor.read()] * readers)
        return kept.pop()

    return tensor._replace(read=read)


def take_rows(tensor: LazyTensor, rows: slice | torch.Tensor) -> LazyTensor:
    of_matrix = operator.itemgetter((rows, slice(None)))
    return tensor.then(lambda weight: of_matrix(weight) if len(weight.shape) == 2 else weight[rows])


def split_columns(matrix: LazyTensor, count: int, width: int) -> list[LazyTensor]:
    """`count` parts, each `width` wide. Where the format allows, reading one unpacks no other."""
    parts = [slice(index * width, (index + 1) * width) for index in range(count)]
    if read_columns := matrix.read_columns:
        # One row shows the matrix's width.
        first_row = _with_size(LazyTensor(matrix.file, lambda: matrix.rows(slice(1))), 1, count * width, "columns")

        def read(columns: slice) -> Any:
            first_row.read()
            return read_columns(columns)

        return [LazyTensor(matrix.file, functools.partial(read, columns)) for columns in parts]
    whole = read_once(_with_size(matrix, 1, count * width, "columns"), count)
    return [whole.then(operator.itemgetter((slice(None), columns))) for columns in parts]


def take_matrix(stack: LazyTensor, index: int, count: int, transposed: bool = False) -> LazyTensor:
    """One of the `count` matrices, or biases, that a tensor holds along its first axis."""
    stack = _with_size(stack, 0, count, "experts")
    return stack.then(lambda weights: weights[index].T if transposed else weights[index])


def deinterleave_rope(tensor: LazyTensor, head_dim: int) -> LazyTensor:
    """Reorders the rows of a query or key projection.

    In Meta's and GGUF's Llama, RoPE pairs a head's neighbouring values. Heddle pairs its two halves, like transformers.
    """

    def reorder(weight: torch.Tensor) -> torch.Tensor:
        rows = torch.arange(weight.shape[0]).view(-1, head_dim // 2, 2).mT.flatten()
        return weight[rows, :] if len(weight.shape) == 2 else weight[rows]

    return tensor.then(reorder)
