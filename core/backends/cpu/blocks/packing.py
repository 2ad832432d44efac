"""Moves a GGUF file's blocks into panels. No weight changes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from heddle.core.backends.cpu.blocks.activations import GROUP, STEPS
from heddle.core.backends.cpu.blocks.encoding import SECTION_GROUPS, BlockEncoding
from heddle.core.backends.cpu.compiler import Ints, Kernel, Words
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.weights.blocks import Blocks
from heddle.core.weights.grouped import MAX_PADDING, Weight

CHUNK_WEIGHTS = 2**20  # unpacked at a time, so that they stay in the processor's cache


class BlockLayout(NamedTuple):
    parts: list[Blocks]
    encoding: BlockEncoding
    width: int
    order: np.ndarray | None  # the input that each column takes, or -1 for one that another rank has


def block_layout(weights: Sequence[Weight]) -> BlockLayout | None:
    """None unless the parts are alike, and in a format that this processor has a tile for."""
    parts = [part for part in weights if isinstance(part, Blocks)]
    if len(parts) < len(weights) or not (encoding := BlockEncoding.of(parts[0].format)):
        return None
    columns, width = parts[0].columns, parts[0].stored_width
    if not all(part.format == parts[0].format and torch.equal(part.columns, columns) for part in parts):
        return None
    if not 0 < width <= MAX_PADDING * len(columns):
        return None
    order = np.full(width, -1)
    order[columns.numpy()] = np.arange(len(columns))
    return BlockLayout(parts, encoding, width, None if np.array_equal(order, np.arange(width)) else order)


def pack_blocks(parts: list[Blocks], layout: BlockLayout, panels: np.ndarray, run: Callable[..., None]) -> None:
    """Fill the panels of one matrix. `run(kernel, tasks, *arguments)` calls a kernel."""
    encoding, width = layout.encoding, layout.width
    sizes, planes = np.array(encoding.header_fields), np.array(encoding.planes)
    step = max(PANEL, CHUNK_WEIGHTS // width // PANEL * PANEL)
    output = 0
    for part in parts:
        for first in range(0, part.shape[0], step):
            chunk = Blocks(part.data[first : first + step], part.columns, part.format)
            codes, *factors = chunk.unpacked_fields()
            fields = _header_fields(chunk, encoding, factors).numpy()
            headers = fields, fields.shape[1], sizes, len(sizes), encoding.header_lines
            groups = codes.numpy(), width // GROUP, planes, len(planes)
            run(_pack_row, len(codes), *headers, *groups, panels, panels.shape[1], output)
            output += len(codes)


def _header_fields(blocks: Blocks, encoding: BlockEncoding, factors: list[torch.Tensor]) -> torch.Tensor:
    """int32 [outputs, headers, fields], from the groups' scales and offsets."""
    scaling = encoding.scaling
    data = blocks.data.unflatten(1, (-1, blocks.format.block_bytes))
    fields = []
    for index, values in enumerate(factors[: 1 + scaling.has_minimums]):
        start = scaling.units_at + 2 * index
        units = data[..., start : start + scaling.unit_bits // 8].contiguous()
        if scaling.unit_bits == 16:
            units = units.view(torch.int16)
        if not scaling.multiple_bits:
            fields.append(
                pad(units[..., 0].int(), (0, -units.shape[1] % SECTION_GROUPS)).unflatten(1, (-1, SECTION_GROUPS))
            )
            continue
        if index:  # an offset is a minimum with the other sign
            units = units ^ -(2**15)
        multiples = values.unflatten(1, (units.shape[1], -1)) / units.view(torch.float16).float()
        fields += [units.int(), multiples.nan_to_num_(0).round_().int()]
    return torch.cat(fields, 2)


@Kernel
def _pack_row(
    row: int,
    thread: int,
    fields: Words,
    headers: int,
    sizes: Ints,
    field_count: int,
    header_lines: int,
    codes: Words,
    groups: int,
    planes: Ints,
    plane_count: int,
    panels: Words,
    words: int,
    first_output: int,
) -> None:
    output = first_output + row
    out = panels + (output // PANEL * words + output % PANEL)
    for section in range(headers):
        header = row * headers + section
        stream = filled = line = 0
        for field in range(field_count):
            stream |= (fields[header * field_count + field] & (1 << sizes[field]) - 1) << filled
            filled += sizes[field]
            out[line * PANEL] = stream
            if filled > 32:
                stream >>= 32
                filled -= 32
                line += 1
                out[line * PANEL] = stream
        out = out + header_lines * PANEL
        first = row * groups + section * SECTION_GROUPS
        for group in range(first, min(first + SECTION_GROUPS, (row + 1) * groups)):
            for plane in range(plane_count):
                lowest, bits = planes[2 * plane], planes[2 * plane + 1]
                step = group * STEPS
                for _ in range(bits):
                    word = 0
                    for shift in range(0, 8, bits):
                        word |= (codes[step] >> lowest & 0x01010101 * ((1 << bits) - 1)) << shift
                        step += 1
                    out[0] = word
                    out = out + PANEL
