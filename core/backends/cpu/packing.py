"""Packs weights into the panels that the matmul kernels read."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from heddle.core.backends.cpu import float_columns, grouped, linear, minifloats, outliers, rowwise, w8a8
from heddle.core.backends.cpu.blocks.activations import GROUP
from heddle.core.backends.cpu.blocks.encoding import BlockEncoding
from heddle.core.backends.cpu.blocks.packing import BlockLayout, block_layout, pack_blocks
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.compiler import Kernel
from heddle.core.backends.cpu.encodings import FLOAT_CODES, number_of
from heddle.core.backends.cpu.float_columns import FloatColumns
from heddle.core.backends.cpu.form import SPARE_ADDERS
from heddle.core.backends.cpu.memory import Arena, padded
from heddle.core.backends.cpu.outliers import MAX_MATRIX_NOISE, MAX_ROW_NOISE, NOISE, OUTLIER, TYPICAL, Outliers
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.config import DRAFT_BITS
from heddle.core.models.config import Activation
from heddle.core.weights.balance import QUANTIZED_TOLERANCE, TOLERANCE, bounded_column_scales, column_scales
from heddle.core.weights.blocks import Blocks
from heddle.core.weights.grouped import Grouped, Layout, Weight, dequantized, laid_out, matrices_of
from heddle.core.weights.minifloats import FP8, Minifloats

PACK_ROWS = 8 * PANEL  # rows of weights that are converted to float32 at a time
REQUANTIZED_GROUP = 64  # inputs in a group of our own formats, whose even and odd inputs each have a scale


class PackedMatrix(Struct, frozen=True):
    """The CPU back end's `Matrix`."""

    words: np.ndarray  # [matrix of the stack, panel, word]
    outputs: int
    inputs: int  # with any padding
    encoding: int  # the number of one of `encodings.py`, or the bits if there are no groups
    group_size: int  # inputs in a quantization group, or 0 if there are no groups
    order: np.ndarray | None  # the input that each column takes, if the groups are shuffled
    activation: Activation | None
    gated: bool
    column_scales: np.ndarray | None  # [matrix of the stack, column]: the weights were divided by these
    outliers: Outliers | None  # weights that are left out of `words`
    float_columns: FloatColumns | None  # columns whose activations are not quantized
    blocks: BlockEncoding | None = None  # if the panels have a GGUF file's codes, for 8-bit activations

    @property
    def bits(self) -> int:
        return self.encoding % FLOAT_CODES

    @property
    def row_width(self) -> int:
        """Of the rows that it multiplies."""
        return self.inputs if self.order is None else int(np.count_nonzero(self.order >= 0))

    @property
    def activation_factors(self) -> np.ndarray | None:
        """[matrix of the stack, column]: what multiplies a row before it is quantized."""
        if not self.float_columns:
            return self.column_scales
        masks = self.float_columns.masks
        return masks if self.column_scales is None else masks * self.column_scales

    @property
    def activation_bits(self) -> int:
        return 8 if self.is_w8a8 or self.blocks else 16

    @property
    def is_w8a8(self) -> bool:
        return (self.bits, self.group_size) == (8, 0)


class _Findings(Struct):
    """What packing one matrix of a stack has left out of its panels, and how much it would lose in fewer bits."""

    column_scales: torch.Tensor | None
    outlier_places: list[np.ndarray] = []
    outlier_values: list[np.ndarray] = []
    squared_noise: float = 0  # summed over its rows


class Packer:
    def __init__(self, pool: ThreadPool, bits: int) -> None:
        """Weights that have more than `bits` are requantized to that, unless they would lose too much. 8 means W8A8."""
        self.stored = Counter[int]()  # how many weights are stored in each number of bits
        self.unpacks = False  # whether requantized weights are stored in 16 bits again
        self._pool = pool
        self._bits = bits
        self._arena = Arena()
        self._scratch: dict[int, np.ndarray] = {}

    def scratch(self, width: int) -> np.ndarray:
        """Room for one int16 panel for each thread."""
        if width not in self._scratch:
            self._scratch[width] = self._arena.zeros((self._pool.threads, linear.panel_words(width)), np.uint32)
        return self._scratch[width]

    def pack(
        self, weights: list[Weight], bias: torch.Tensor | None, activation: Activation | None, count: int
    ) -> PackedMatrix:
        blocks = block_layout(weights)
        if blocks and blocks.encoding.bits <= self._bits:
            matrix = self._pack_blocks(blocks, bias, activation, count)
        else:
            matrix = self._pack_for_widening(weights, bias, activation, count)
        self.stored[matrix.bits] += count * matrix.outputs * matrix.inputs
        return matrix

    def _pack_blocks(
        self, layout: BlockLayout, bias: torch.Tensor | None, activation: Activation | None, count: int
    ) -> PackedMatrix:
        encoding = layout.encoding
        matrices = matrices_of(layout.parts, count)
        outputs = sum(part.shape[0] for part in matrices[0])
        shape = count, padded(outputs, PANEL) // PANEL, encoding.panel_words(layout.width)
        words = self._arena.zeros(shape, np.uint32)
        for parts, panels in zip(matrices, words, strict=True):
            pack_blocks(parts, layout, panels, self._run)
        _set_bias(words, bias)
        gated = bool(activation) and len(matrices[0]) == 2
        sizes = outputs, layout.width, encoding.bits, encoding.scaling.group_size
        whole_blocks: list[Weight] = [Blocks.of(part.data, part.format) for part in layout.parts]
        apart = float_columns.find(matrices_of(whole_blocks, count), GROUP, activation_bits=8)
        return PackedMatrix(words, *sizes, layout.order, activation, gated, None, None, apart, encoding)

    def _pack_for_widening(
        self, weights: list[Weight], bias: torch.Tensor | None, activation: Activation | None, count: int
    ) -> PackedMatrix:
        layout = Layout(weights) if self._bits == 8 else laid_out(weights, count)
        matrices = matrices_of(layout.parts, count)
        outputs = sum(part.shape[0] for part in matrices[0])
        inputs = layout.parts[0].shape[1]
        bits = 8 if self._bits == 8 else layout.bits
        encoding = number_of(layout.codebook) if layout.codebook else bits
        if self._bits == 8:
            panel_words = linear.panel_words(w8a8.half_width(inputs))
        else:
            panel_words = grouped.grouped_words(inputs, encoding, layout.size)
        # Weights that are requantized below are temporary, and the arena never frees memory.
        zeros = np.zeros if bits > self._bits else self._arena.zeros
        words = zeros((count, padded(outputs, PANEL) // PANEL, panel_words), np.uint32)
        findings = []
        for index, (parts, panels) in enumerate(zip(matrices, words, strict=True)):
            if layout.codebook:
                findings.append(self._pack_minifloats([part for part in parts if isinstance(part, Minifloats)], panels))
            elif layout.size:
                self._pack_grouped(parts, outputs, inputs, bits, layout.size, panels)
                findings.append(_Findings(None if layout.column_scales is None else layout.column_scales[index]))
            else:
                findings.append(self._pack_plain([dequantized(part) for part in parts], inputs, bits, panels))
        _set_bias(words, bias)
        order = None if layout.order is None else layout.order.numpy()
        gated = bool(activation) and len(matrices[0]) == 2
        has_fixed_columns = layout.size and layout.codebook != FP8  # floats' columns are balanced one by one
        apart = float_columns.find(matrices, layout.size, 16, layout.column_scales) if has_fixed_columns else None
        left_out = _stacked_scales(findings, inputs), _stacked_outliers(findings), apart
        matrix = PackedMatrix(words, outputs, inputs, encoding, layout.size, order, activation, gated, *left_out)
        noise = math.sqrt(sum(found.squared_noise for found in findings) / (count * outputs))
        if noise > MAX_MATRIX_NOISE and DRAFT_BITS < self._bits < bits:  # a draft's errors only cost time
            matrix = replace(matrix, words=self._arena.zeros(words.shape, np.uint32))
            matrix.words[:] = words
            return matrix
        return self.requantized(matrix, self._bits)

    def requantized(self, matrix: PackedMatrix, bits: int) -> PackedMatrix:
        """A copy of the matrix in `bits`, or the matrix itself if it has no more than that."""
        if matrix.bits <= bits or matrix.blocks:
            return matrix
        width = matrix.inputs
        count, panels, _ = matrix.words.shape
        group_size = math.gcd(padded(width, PANEL), REQUANTIZED_GROUP)
        scratch = self.scratch(width)
        zeros = np.zeros if self.unpacks else self._arena.zeros
        words = zeros((count, panels, grouped.grouped_words(width, bits, group_size)), np.uint32)
        source = width, matrix.words, matrix.encoding, matrix.group_size, scratch
        self._run(grouped.requantize, count * panels, *source, words, bits, group_size)
        self._add_corrections(words, count * panels, width, bits, group_size)
        if not self.unpacks:
            return replace(matrix, words=words, encoding=bits, group_size=group_size)
        unpacked = self._arena.zeros((count, panels, linear.panel_words(width)), np.uint32)
        self._run(grouped.unpack, count * panels, width, words, bits, group_size, unpacked)
        return replace(matrix, words=unpacked, encoding=16, group_size=0)

    def _pack_grouped(
        self, parts: list[Weight], outputs: int, inputs: int, bits: int, group_size: int, panels: np.ndarray
    ) -> None:
        fields = [(part.codes, part.scales, part.offsets) for part in parts if isinstance(part, Grouped)]
        codes, scales, offsets = (torch.cat(field).numpy() for field in zip(*fields, strict=True))
        self._run(grouped.pack, outputs, codes, scales, offsets, inputs, bits, group_size, panels)
        self._add_corrections(panels, len(panels), inputs, bits, group_size)

    def _pack_minifloats(self, parts: list[Minifloats], panels: np.ndarray) -> _Findings:
        """Balancing changes no weight here: FP8's exponents take a column's power of two, and scales a group's."""
        inputs, bits, group_size = parts[0].shape[1], parts[0].bits, parts[0].block
        codebook = parts[0].codebook
        encoding = number_of(codebook)
        data = torch.cat([part.data for part in parts]).numpy()
        scales = torch.cat([part.scales for part in parts])
        balance = bounded_column_scales(parts if bits == 8 else [part.scales.abs() for part in parts])
        factors = 1 / _padded_scales(balance if bits == 8 else None, inputs)
        if bits == 4 and balance is not None:
            scales /= balance
            balance = balance.repeat_interleave(group_size)
        layout = len(data), inputs, encoding, group_size, np.array([*codebook.values, codebook.unit], np.float32)
        self._run(minifloats.pack, len(panels), data, scales.numpy(), factors, *layout, panels, self.scratch(inputs))
        self._add_corrections(panels, len(panels), inputs, encoding, group_size)
        return _Findings(balance)

    def _pack_plain(self, parts: list[torch.Tensor], inputs: int, bits: int, words: np.ndarray) -> _Findings:
        """Balance rows of weights, quantize them just as rows of activations are, and transpose them into panels."""
        findings = _Findings(column_scales(parts, QUANTIZED_TOLERANCE if bits == 8 else TOLERANCE))
        scales = _padded_scales(findings.column_scales, inputs)
        quantized = np.empty((PACK_ROWS, linear.quantized_words(inputs)), np.uint32)
        options = rowwise.Quantization(bits, w8a8.UNSIGNED).options()
        width = w8a8.half_width(inputs) if bits == 8 else inputs
        for first, floats in _float_chunks(parts, inputs):
            if findings.column_scales is not None:
                self._run(rowwise.scale_columns, len(floats), floats, inputs, 1 / scales)
            self._take_outliers(floats, first, inputs, scales, findings)
            self._run(rowwise.quantize, len(floats), inputs, floats, quantized, options, self.scratch(inputs))
            self._run(linear.pack, len(floats) // PANEL, quantized, width, words[first // PANEL :])
        return findings

    def _take_outliers(
        self, floats: np.ndarray, first: int, inputs: int, scales: np.ndarray, findings: _Findings
    ) -> None:
        """Move the outliers of noisy rows from `floats` to the findings, and add the noise that remains."""
        measures = np.empty((len(floats), outliers.MEASURE_WORDS), np.float32)
        arguments = floats, inputs, np.minimum(scales, 1), measures
        self._run(outliers.measure, len(floats), *arguments)
        noisy = np.flatnonzero(measures[:, NOISE] > MAX_ROW_NOISE)
        if len(noisy):
            indices, columns = np.nonzero(np.abs(floats[noisy]) > OUTLIER * measures[noisy, TYPICAL, None])
            rows = noisy[indices]
            findings.outlier_places.append(np.stack([first + rows, columns], 1))
            findings.outlier_values.append(floats[rows, columns] * scales[columns])
            floats[rows, columns] = 0
            self._run(outliers.measure, len(floats), *arguments)
        findings.squared_noise += np.square(measures[:, NOISE], dtype=float).sum()

    def _add_corrections(self, words: np.ndarray, panels: int, inputs: int, encoding: int, group_size: int) -> None:
        if SPARE_ADDERS:  # only then does a tile use Winograd's identity, and read them
            self._run(grouped.add_corrections, panels, inputs, words, encoding, group_size, self.scratch(inputs))

    def _run(self, kernel: Kernel, tasks: int, *arguments: np.ndarray | int) -> None:
        table = CallTable()
        table.add(kernel, np.array([tasks], np.int64), 1, *arguments)
        table.replay(self._pool.run)


def _set_bias(words: np.ndarray, bias: torch.Tensor | None) -> None:
    """It is the last line of each panel."""
    if bias is not None:
        for panels, matrix_bias in zip(words, bias.float().chunk(len(words)), strict=True):
            panels.view(np.float32)[:, -PANEL:].flat[: len(matrix_bias)] = matrix_bias.numpy()


def _float_chunks(parts: list[torch.Tensor], inputs: int) -> Iterator[tuple[int, np.ndarray]]:
    """The parts' rows in float32, a few whole panels at a time, each with the index of its first row."""
    outputs = sum(map(len, parts))
    floats = np.zeros((PACK_ROWS, linear.row_words(inputs)), np.float32)
    for first in range(0, outputs, PACK_ROWS):
        start = -first
        for part in parts:
            piece = part[max(-start, 0) : max(PACK_ROWS - start, 0)]
            torch.from_numpy(floats[max(start, 0) :][: len(piece), :inputs]).copy_(piece)
            start += len(part)
        floats[start:] = 0
        yield first, floats[: padded(start, PANEL)]


def _padded_scales(scales: torch.Tensor | None, inputs: int) -> np.ndarray:
    row = np.ones(linear.row_words(inputs), np.float32)
    if scales is not None:
        row[:inputs] = scales.numpy()
    return row


def _stacked_scales(findings: list[_Findings], inputs: int) -> np.ndarray | None:
    if all(found.column_scales is None for found in findings):
        return None
    return np.stack([_padded_scales(found.column_scales, inputs) for found in findings])


def _stacked_outliers(findings: list[_Findings]) -> Outliers | None:
    starts = np.cumsum([0, *(sum(map(len, found.outlier_values)) for found in findings)])
    if not starts[-1]:
        return None
    places = np.concatenate([places for found in findings for places in found.outlier_places])
    values = np.concatenate([values for found in findings for values in found.outlier_values])
    return Outliers(starts, places, values)
