"""Lays weights out as panels."""

import math
from collections import Counter

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from heddle.core.backends.cpu import grouped, linear, rowwise, w8a8
from heddle.core.backends.cpu.call_table import Table
from heddle.core.backends.cpu.compiler import Kernel
from heddle.core.backends.cpu.form import SPARE_ADDERS
from heddle.core.backends.cpu.memory import Arena, padded
from heddle.core.backends.cpu.thread_pool import Team
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.models.config import Activation
from heddle.core.weights.grouped import Grouped, Layout, Weight, laid_out, widened

PACK_ROWS = 8 * PANEL  # that are widened to float32 at a time
NARROW_GROUP = 64  # inputs, of which the even and the odd ones each have a step


class Panels(Struct, frozen=True):
    words: np.ndarray  # [matrix of the stack, panel, word]
    outputs: int
    inputs: int
    bits: int
    size: int  # of a group
    order: np.ndarray | None
    activation: Activation | None
    gated: bool

    @property
    def bytewise(self) -> bool:
        return (self.bits, self.size) == (8, 0)


class Packer:
    def __init__(self, team: Team, bits: int) -> None:
        """Weights that have more than `bits` are rounded to that. With 8, all are, and so are their activations."""
        self.stored = Counter[int]()  # weights, by their bits
        self._team, self._bits, self._arena = team, bits, Arena()
        self._scratch: dict[int, np.ndarray] = {}

    def scratch(self, width: int) -> np.ndarray:
        """A panel of 16 bits for each thread."""
        if width not in self._scratch:
            self._scratch[width] = self._arena.zeros((self._team.threads, linear.panel_words(width)), np.uint32)
        return self._scratch[width]

    def pack(
        self, weights: list[Weight], bias: torch.Tensor | None, activation: Activation | None, count: int
    ) -> Panels:
        layout = Layout(weights) if self._bits == 8 else laid_out(weights)
        each, bits, size = len(layout.parts) // count, layout.bits, layout.size
        outputs, inputs = sum(part.shape[0] for part in layout.parts[:each]), layout.parts[0].shape[1]
        length = grouped.grouped_words(inputs, bits, size)
        if self._bits == 8:
            bits, length = 8, linear.panel_words(w8a8.half_width(inputs))
        zeros = np.zeros if bits > self._bits else self._arena.zeros
        words = zeros((count, padded(outputs, PANEL) // PANEL, length), np.uint32)
        for index, panels in enumerate(words):
            parts = layout.parts[index * each :][:each]
            if size:
                fields = zip(*((p.codes, p.scales, p.offsets) for p in parts if isinstance(p, Grouped)), strict=True)
                arrays = (torch.cat(field).numpy() for field in fields)
                self._run(grouped.pack, outputs, *arrays, inputs, bits, size, panels)
                self._add_corrections(panels, len(panels), inputs, bits, size)
            else:
                self._pack_plain([*map(widened, parts)], outputs, inputs, bits, panels)
        if bias is not None:
            words[0].view(np.float32)[:, -PANEL:].flat[:outputs] = bias.float().numpy()
        order = None if layout.order is None else layout.order.numpy()
        matrix = Panels(words, outputs, inputs, bits, size, order, activation, bool(activation) and each == 2)
        matrix = self.narrowed(matrix, self._bits)
        self.stored[matrix.bits] += count * outputs * inputs
        return matrix

    def narrowed(self, matrix: Panels, bits: int) -> Panels:
        if matrix.bits <= bits:
            return matrix
        width, (count, panels, _) = matrix.inputs, matrix.words.shape
        size, scratch = math.gcd(padded(width, PANEL), NARROW_GROUP), self.scratch(width)
        words = self._arena.zeros((count, panels, grouped.grouped_words(width, bits, size)), np.uint32)
        source = width, matrix.words, matrix.bits, matrix.size, scratch
        self._run(grouped.narrow, count * panels, *source, words, bits, size)
        self._add_corrections(words, count * panels, width, bits, size)
        return replace(matrix, words=words, bits=bits, size=size)

    def _pack_plain(self, parts: list[torch.Tensor], outputs: int, inputs: int, bits: int, words: np.ndarray) -> None:
        floats = np.empty((PACK_ROWS, linear.row_words(inputs)), np.float32)
        staged = np.empty((PACK_ROWS, linear.staged_words(inputs)), np.uint32)
        needs, width = np.array([bits, 1, w8a8.UNSIGNED]), w8a8.half_width(inputs) if bits == 8 else inputs
        for first in range(0, outputs, PACK_ROWS):
            start, panels = -first, words[first // PANEL :][: PACK_ROWS // PANEL]
            for part in parts:
                piece = part[max(-start, 0) : max(PACK_ROWS - start, 0)]
                torch.from_numpy(floats[max(start, 0) :][: len(piece), :inputs]).copy_(piece)
                start += len(part)
            floats[start:] = 0
            self._run(rowwise.stage, len(panels) * PANEL, inputs, floats, staged, needs, self.scratch(inputs))
            self._run(linear.pack, len(panels), staged, width, panels)

    def _add_corrections(self, words: np.ndarray, panels: int, inputs: int, bits: int, size: int) -> None:
        if SPARE_ADDERS:  # only then does a tile use Winograd's identity, and read them
            self._run(grouped.cross, panels, inputs, words, bits, size, self.scratch(inputs))

    def _run(self, kernel: Kernel, tasks: int, *arguments: np.ndarray | int) -> None:
        (table := Table()).add(kernel, np.array([tasks], np.int64), 1, *arguments)
        table.replay(self._team.run)
