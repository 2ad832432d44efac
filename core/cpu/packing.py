"""Lays weights out as panels."""

import numpy as np
import torch
from msgspec import Struct

from heddle.core.architecture import Activation
from heddle.core.cpu import grouped, linear
from heddle.core.cpu.compiler import Kernel
from heddle.core.cpu.memory import Arena, padded
from heddle.core.cpu.table import Table
from heddle.core.cpu.team import Team
from heddle.core.cpu.tile import PANEL
from heddle.core.weights.grouped import Grouped, Layout, widened

PACK_ROWS = 8 * PANEL  # that are widened to float32 at a time


class Panels(Struct, frozen=True):
    words: np.ndarray  # [matrix of the stack, panel, word]
    outputs: int
    inputs: int
    bits: int
    size: int  # of a group
    order: np.ndarray | None
    activation: Activation | None
    gated: bool


def pack(
    layout: Layout, bias: torch.Tensor | None, activation: Activation | None, count: int, arena: Arena, team: Team
) -> Panels:
    each, bits, size = len(layout.parts) // count, layout.bits, layout.size
    outputs, inputs = sum(part.shape[0] for part in layout.parts[:each]), layout.parts[0].shape[1]
    length = grouped.grouped_words(inputs, bits, size) if size else linear.panel_words(inputs)
    words = arena.zeros((count, padded(outputs, PANEL) // PANEL, length), np.uint32)
    for index, panels in enumerate(words):
        parts = layout.parts[index * each :][:each]
        if size:
            fields = zip(*((p.codes, p.scales, p.offsets) for p in parts if isinstance(p, Grouped)), strict=True)
            _run(
                team, grouped.pack, outputs, *(torch.cat(field).numpy() for field in fields), inputs, bits, size, panels
            )
        else:
            _pack_shorts([*map(widened, parts)], outputs, inputs, panels, team)
    if bias is not None:
        words[0].view(np.float32)[:, -PANEL:].flat[:outputs] = bias.float().numpy()
    order = None if layout.order is None else layout.order.numpy()
    return Panels(words, outputs, inputs, bits, size, order, activation, bool(activation) and each == 2)


def _pack_shorts(parts: list[torch.Tensor], outputs: int, inputs: int, words: np.ndarray, team: Team) -> None:
    floats = np.empty((PACK_ROWS, linear.row_words(inputs)), np.float32)
    staged = np.empty((PACK_ROWS, linear.staged_words(inputs)), np.uint32)
    for first in range(0, outputs, PACK_ROWS):
        start, panels = -first, words[first // PANEL :][: PACK_ROWS // PANEL]
        for part in parts:
            piece = part[max(-start, 0) : max(PACK_ROWS - start, 0)]
            torch.from_numpy(floats[max(start, 0) :][: len(piece), :inputs]).copy_(piece)
            start += len(part)
        floats[start:] = 0
        _run(team, linear.stage, len(panels) * PANEL, floats, inputs, staged)
        _run(team, linear.pack, len(panels), staged, inputs, panels)


def _run(team: Team, kernel: Kernel, tasks: int, *arguments: np.ndarray | int) -> None:
    (table := Table()).add(kernel, np.array([tasks], np.int64), 1, *arguments)
    table.replay(team.run)
