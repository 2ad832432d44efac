"""Records the operations that need only rows and weights: matmuls, and the kernels of `rowwise.py`."""

import numpy as np
import torch

from heddle.core.backends.cpu import float_columns, grouped, linear, outliers, rowwise, w8a8
from heddle.core.backends.cpu.blocks.activations import RowFormat
from heddle.core.backends.cpu.blocks.kernels import SCRATCH_WIDTH, kernels_of
from heddle.core.backends.cpu.buffers import Buffer, BufferPool, RowCount
from heddle.core.backends.cpu.call_table import CallTable, floats
from heddle.core.backends.cpu.compiler import Kernel
from heddle.core.backends.cpu.linear import row_words
from heddle.core.backends.cpu.memory import Arena
from heddle.core.backends.cpu.packing import PackedMatrix, Packer
from heddle.core.backends.cpu.rowwise import Quantization
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.models.config import Activation
from heddle.core.weights.grouped import Weight


class RowOps:
    def __init__(self, pool: ThreadPool, bits: int) -> None:
        """`bits` is the most that a weight is stored in."""
        self._arena = Arena()
        self.table = CallTable()
        self.packer = Packer(pool, bits)
        self.buffers = BufferPool(self._arena)

    def matrix(
        self,
        parts: list[Weight],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        count: int = 1,
    ) -> PackedMatrix:
        return self.packer.pack(parts, bias, activation, count)

    def norm_weight(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> np.ndarray:
        rows = torch.stack([weight] if bias is None else [weight, bias])
        padded = self._arena.zeros((len(rows), row_words(len(weight))), np.float32)
        padded[:, : len(weight)] = rows.float().numpy()
        return padded

    def norm(self, x: Buffer, weight: np.ndarray, eps: float, add: Buffer | None = None) -> Buffer:
        addend = None if add is None else add.floats
        has_bias = len(weight) == 2
        arguments = x.for_update(), add is not None, addend, weight, has_bias, floats(eps)
        return self.by_row(rowwise.norm, x.count, x.width, *arguments)

    def add(self, x: Buffer, y: Buffer | None, scale: float = 1.0) -> Buffer:
        addend = None if y is None else y.floats
        return self.by_row(rowwise.add, x.count, x.width, x.floats, y is not None, addend, floats(scale))

    def multiply(self, x: Buffer, y: Buffer) -> Buffer:
        return self.by_row(rowwise.multiply, x.count, x.width, x.floats, y.floats, y.width)

    def concatenate(self, x: Buffer, y: Buffer) -> Buffer:
        return self.by_row(rowwise.concatenate, x.count, x.width + y.width, x.floats, x.width, y.floats)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        pieces = -(-x.width // rowwise.SOFT_CAP_COLUMNS)
        self.table.add(rowwise.soft_cap, x.count.rows, pieces, x.for_update(), x.width, floats(cap))
        return x

    def look_up(
        self, table: PackedMatrix, ids: np.ndarray, count: RowCount, first: int = 0, scale: float = 1.0
    ) -> Buffer:
        out = self.buffers.take(count, table.inputs)
        arguments = ids, first, table.words, table.outputs, out.width, floats(scale), out.floats
        if table.blocks:
            self.table.add(kernels_of(table.blocks).embed, out.count.rows, 1, *arguments, *self._block_arguments(table))
        elif table.is_w8a8:
            self.table.add(w8a8.embed, out.count.rows, 1, *arguments, self.packer.scratch(table.inputs))
        else:
            self.table.add(grouped.embed, out.count.rows, 1, *arguments, *self._format_arguments(table))
        if table.column_scales is not None:
            self.table.add(rowwise.scale_columns, out.count.rows, 1, out.floats, out.width, table.column_scales)
        if table.outliers:
            lookup = ids, first, floats(scale), out.floats, out.width
            self.table.add(outliers.add_to_embedding, out.count.rows, 1, *table.outliers, *lookup)
        if table.order is None:
            return out
        return self._reordered(out, np.argsort(table.order)[-table.row_width :])

    def gather(self, x: Buffer, sources: np.ndarray, count: RowCount) -> Buffer:
        """Copy the rows that `sources` names."""
        return self.by_row(rowwise.gather, count, x.width, sources, x.floats)

    def by_row(self, kernel: Kernel, count: RowCount, width: int, *arguments: np.ndarray | int | None) -> Buffer:
        """Record a kernel of `rowwise.py` that writes new rows, and can quantize them."""
        out = self.buffers.take(count, width)
        self.table.add(kernel, count.rows, 1, *arguments, *out.as_output(), self.packer.scratch(width))
        return out

    def product(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        """The matmul, before its activation."""
        if matrix.order is not None:
            x = self._reordered(x, matrix.order)
        bits = matrix.activation_bits
        addresses = self.table.word(matrix.activation_factors), self.table.word(x.count.row_matrices)
        self._quantize(x, Quantization(bits, 0, *addresses, matrix.blocks.row_format if matrix.blocks else RowFormat()))
        out = self.buffers.take(x.count, matrix.outputs)
        width = w8a8.half_width(x.width) if matrix.is_w8a8 else x.width
        panels = matrix.words.shape[1]
        arguments = x.count.rows, x.quantized, width, matrix.words, matrix.outputs, out.floats
        if matrix.blocks:
            kernel = kernels_of(matrix.blocks).multiply
            self.table.add(kernel, x.count.groups, panels, *arguments, *self._block_arguments(matrix))
        elif matrix.group_size:
            self.table.add(grouped.multiply, x.count.groups, panels, *arguments, *self._format_arguments(matrix))
        else:
            self.table.add(linear.multiply, x.count.groups, panels, *arguments, bits)
        if matrix.outliers:
            self._add_float_products(outliers.add_products, matrix.outliers, x, out)
        if apart := matrix.float_columns:
            self._add_float_products(float_columns.add_products, (apart.starts, apart.inputs, apart.weights), x, out)
        return out

    def activated(self, product: Buffer, matrix: PackedMatrix) -> Buffer:
        if not matrix.activation:
            return product
        width = product.width // 2 if matrix.gated else product.width
        activation = rowwise.activation_arguments(matrix.activation)
        return self.by_row(rowwise.activate, product.count, width, product.floats, matrix.gated, *activation)

    def _add_float_products(self, kernel: Kernel, weights: tuple[np.ndarray, ...], x: Buffer, out: Buffer) -> None:
        rows = x.count.row_matrices, x.floats, x.width, out.floats, out.width
        self.table.add(kernel, x.count.rows, 1, *weights, *rows)

    def _reordered(self, x: Buffer, order: np.ndarray) -> Buffer:
        out = self.buffers.take(x.count, len(order))
        self.table.add(linear.reorder, x.count.rows, 1, x.floats, x.width, order, out.width, out.floats)
        return out

    def _quantize(self, x: Buffer, quantization: Quantization) -> None:
        """Record a call that fills `x.quantized`, unless the kernel that writes `x` can do so."""
        if not x.request_quantized(quantization):
            arguments = x.width, x.floats, x.quantized, quantization.options(), self.packer.scratch(x.width)
            self.table.add(rowwise.quantize, x.count.rows, 1, *arguments)
            x.quantization = quantization

    def _block_arguments(self, matrix: PackedMatrix) -> tuple[int, np.ndarray]:
        return matrix.words.shape[2], self.packer.scratch(SCRATCH_WIDTH)

    def _format_arguments(self, matrix: PackedMatrix) -> tuple[int, int, np.ndarray]:
        """The arguments by which a kernel of `grouped.py` widens the matrix."""
        return matrix.encoding, matrix.group_size, self.packer.scratch(matrix.inputs)
