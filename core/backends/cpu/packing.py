"""Packs weights into the panels that the matmul kernels read."""

import math
from collections import Counter

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from heddle.core.backends.cpu import grouped, linear, rowwise, w8a8
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.compiler import Kernel
from heddle.core.backends.cpu.form import SPARE_ADDERS
from heddle.core.backends.cpu.memory import Arena, padded
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.models.config import Activation
from heddle.core.weights.grouped import Grouped, Layout, Weight, dequantized, laid_out

PACK_ROWS = 8 * PANEL  # rows of weights that are converted to float32 at a time
REQUANTIZED_GROUP = 64  # inputs in a group of our own formats, whose even and odd inputs each have a scale


class PackedMatrix(Struct, frozen=True):
    """The CPU back end's `Matrix`."""

    words: np.ndarray  # [matrix of the stack, panel, word]
    outputs: int
    inputs: int
    bits: int
    group_size: int  # inputs in a quantization group, or 0 if there are no groups
    order: np.ndarray | None  # the input that each column takes, if the groups are shuffled
    activation: Activation | None
    gated: bool

    @property
    def is_w8a8(self) -> bool:
        return (self.bits, self.group_size) == (8, 0)


class Packer:
    def __init__(self, pool: ThreadPool, bits: int) -> None:
        """Weights that have more than `bits` are requantized to that. 8 means W8A8, for all weights."""
        self.stored = Counter[int]()  # how many weights are stored in each number of bits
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
        layout = Layout(weights) if self._bits == 8 else laid_out(weights)
        parts_per_matrix = len(layout.parts) // count
        outputs = sum(part.shape[0] for part in layout.parts[:parts_per_matrix])
        inputs = layout.parts[0].shape[1]
        if self._bits == 8:
            bits = 8
            panel_words = linear.panel_words(w8a8.half_width(inputs))
        else:
            bits = layout.bits
            panel_words = grouped.grouped_words(inputs, bits, layout.size)
        # Weights that are requantized below are temporary, and the arena never frees memory.
        zeros = np.zeros if bits > self._bits else self._arena.zeros
        words = zeros((count, padded(outputs, PANEL) // PANEL, panel_words), np.uint32)
        for index, panels in enumerate(words):
            parts = layout.parts[index * parts_per_matrix :][:parts_per_matrix]
            if layout.size:
                self._pack_grouped(parts, outputs, inputs, bits, layout.size, panels)
            else:
                self._pack_plain([dequantized(part) for part in parts], outputs, inputs, bits, panels)
        if bias is not None:  # it is the last line of each panel
            words[0].view(np.float32)[:, -PANEL:].flat[:outputs] = bias.float().numpy()
        order = None if layout.order is None else layout.order.numpy()
        gated = bool(activation) and parts_per_matrix == 2
        matrix = PackedMatrix(words, outputs, inputs, bits, layout.size, order, activation, gated)
        matrix = self.requantized(matrix, self._bits)
        self.stored[matrix.bits] += count * outputs * inputs
        return matrix

    def requantized(self, matrix: PackedMatrix, bits: int) -> PackedMatrix:
        """A copy of the matrix in `bits`, or the matrix itself if it has no more than that."""
        if matrix.bits <= bits:
            return matrix
        width = matrix.inputs
        count, panels, _ = matrix.words.shape
        group_size = math.gcd(padded(width, PANEL), REQUANTIZED_GROUP)
        scratch = self.scratch(width)
        words = self._arena.zeros((count, panels, grouped.grouped_words(width, bits, group_size)), np.uint32)
        source = width, matrix.words, matrix.bits, matrix.group_size, scratch
        self._run(grouped.requantize, count * panels, *source, words, bits, group_size)
        self._add_corrections(words, count * panels, width, bits, group_size)
        return replace(matrix, words=words, bits=bits, group_size=group_size)

    def _pack_grouped(
        self, parts: list[Weight], outputs: int, inputs: int, bits: int, group_size: int, panels: np.ndarray
    ) -> None:
        fields = [(part.codes, part.scales, part.offsets) for part in parts if isinstance(part, Grouped)]
        codes, scales, offsets = (torch.cat(field).numpy() for field in zip(*fields, strict=True))
        self._run(grouped.pack, outputs, codes, scales, offsets, inputs, bits, group_size, panels)
        self._add_corrections(panels, len(panels), inputs, bits, group_size)

    def _pack_plain(self, parts: list[torch.Tensor], outputs: int, inputs: int, bits: int, words: np.ndarray) -> None:
        """Quantize rows of weights just as rows of activations are, and transpose them into panels."""
        floats = np.empty((PACK_ROWS, linear.row_words(inputs)), np.float32)
        quantized = np.empty((PACK_ROWS, linear.quantized_words(inputs)), np.uint32)
        options = rowwise.quantize_options(bits, w8a8.UNSIGNED)
        width = w8a8.half_width(inputs) if bits == 8 else inputs
        for first in range(0, outputs, PACK_ROWS):
            start = -first
            panels = words[first // PANEL :][: PACK_ROWS // PANEL]
            for part in parts:
                piece = part[max(-start, 0) : max(PACK_ROWS - start, 0)]
                torch.from_numpy(floats[max(start, 0) :][: len(piece), :inputs]).copy_(piece)
                start += len(part)
            floats[start:] = 0
            self._run(rowwise.quantize, len(panels) * PANEL, inputs, floats, quantized, options, self.scratch(inputs))
            self._run(linear.pack, len(panels), quantized, width, panels)

    def _add_corrections(self, words: np.ndarray, panels: int, inputs: int, bits: int, group_size: int) -> None:
        if SPARE_ADDERS:  # only then does a tile use Winograd's identity, and read them
            self._run(grouped.add_corrections, panels, inputs, words, bits, group_size, self.scratch(inputs))

    def _run(self, kernel: Kernel, tasks: int, *arguments: np.ndarray | int) -> None:
        table = CallTable()
        table.add(kernel, np.array([tasks], np.int64), 1, *arguments)
        table.replay(self._pool.run)
