"""The kernels of each encoding, which are compiled only for those that a model has.

A few rows are bound by memory, and unpack the codes in registers. For more, the panel is unpacked once into the
thread's scratch.
"""

import functools
from typing import Any, NamedTuple

from numba import int32, types

from heddle.core.backends.cpu.blocks.activations import GROUP, STEPS, WINOGRAD_STEPS
from heddle.core.backends.cpu.blocks.encoding import HEADER_INPUTS, BlockEncoding
from heddle.core.backends.cpu.blocks.tile import (
    BYTES,
    FUSED_ROWS,
    SCALES,
    SECOND,
    UNPACKED_LINES,
    UNPACKED_ROWS,
    BlockTile,
    Operands,
    PanelReader,
)
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words, shared
from heddle.core.backends.cpu.linear import PREFETCH_WORDS, locate, panel_words, quantized_words, row_words
from heddle.core.backends.cpu.primitives import as_bytes, as_floats, primitive
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.weights.formats.ggml import TYPES

MAX_FUSED_ROWS = 48 if FUSED_ROWS == 8 else 8

# A kernel knows its encoding by its place here, since Numba's cache needs a closure to be of plain numbers.
_ENCODINGS = [BlockEncoding.of(block_format) for block_format in TYPES.values()]


class Kernels(NamedTuple):
    multiply: Kernel
    embed: Kernel


@shared
def scratch_width(width: int) -> int:
    """The width of an int16 panel that has room for an unpacked one."""
    return -(-width // HEADER_INPUTS) * HEADER_INPUTS


def _of_encoding(emit: Any) -> Any:
    """Make a primitive whose first argument is an encoding's number, which has to be a constant."""

    @primitive(lambda *kinds: types.void(*(k if isinstance(k, types.CPointer) else types.int64 for k in kinds)))
    def emit_for(builder: Any, number: Any, *arguments: Any) -> None:
        emit(builder, _ENCODINGS[number.constant], *arguments)

    return emit_for


@_of_encoding
def _unpack_scales(builder: Any, encoding: BlockEncoding, *arguments: Any) -> None:
    PanelReader(builder, encoding).unpack_scales(*arguments)


@_of_encoding
def _unpack_codes(builder: Any, encoding: BlockEncoding, *arguments: Any) -> None:
    PanelReader(builder, encoding).unpack_codes(*arguments)


@_of_encoding
def _fused_tile(builder: Any, encoding: BlockEncoding, rows: Any, *operands: Any) -> None:
    BlockTile(builder, encoding, Operands(*operands), is_fused=True).emit(rows)


@_of_encoding
def _unpacked_tile(builder: Any, encoding: BlockEncoding, rows: Any, *operands: Any) -> None:
    BlockTile(builder, encoding, Operands(*operands), is_fused=False).emit(rows)


@functools.cache
def kernels_of(encoding: BlockEncoding) -> Kernels:
    number = _ENCODINGS.index(encoding)
    header_words, code_words = encoding.header_lines * PANEL, encoding.bits * PANEL
    zero_point, is_split, has_offsets = encoding.zero_point, encoding.parts == 2, encoding.scaling.has_minimums
    winograd_steps = WINOGRAD_STEPS if encoding.uses_winograd else 0
    limit = encoding.row_format.limit

    @Kernel
    def multiply(
        task: int,
        thread: int,
        counts: Ints,
        quantized: Words,
        width: int,
        panels: Words,
        outputs: int,
        out: Floats,
        words: int,
        scratch: Words,
    ) -> None:
        """Multiply a row group by a panel of `words`. Several tiles share the prefetching of the next panel."""
        first, rows, index, column = locate(task, counts, outputs)
        stride, out_stride = quantized_words(width), row_words(outputs)
        groups, headers = width // GROUP, scratch_width(width) // HEADER_INPUTS
        panel = panels + index * words
        codes = panel + headers * header_words
        unpacked = scratch + thread * panel_words(scratch_width(width))
        _unpack_scales(number, panel, headers, unpacked, PREFETCH_WORDS)
        is_fused = rows <= MAX_FUSED_ROWS
        if not is_fused:
            _unpack_codes(number, codes, groups, unpacked, PREFETCH_WORDS)
        tiles = -(-rows // (FUSED_ROWS if is_fused else UNPACKED_ROWS))
        step = code_words if tiles == 1 else -(-words // (tiles * groups))
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            a = quantized + (first + low) * stride
            c = out + ((first + low) * out_stride + column)
            prefetch = codes + PREFETCH_WORDS if tiles == 1 else panel + (words + words * tile // tiles)
            if is_fused:
                _fused_tile(number, high - low, a, stride, codes, unpacked, groups, c, out_stride, prefetch, step)
            else:
                _unpacked_tile(number, high - low, a, stride, codes, unpacked, groups, c, out_stride, prefetch, step)

    @Kernel
    def embed(
        row: int,
        thread: int,
        tokens: Ints,
        first: int,
        panels: Words,
        outputs: int,
        width: int,
        factor: Floats,
        x: Floats,
        words: int,
        scratch: Words,
    ) -> None:
        """Read a token's row back out of the panels, as `grouped.embed` does."""
        token = tokens[row] - first
        out = x + row * row_words(width)
        if not 0 <= token < outputs:  # another rank has it
            for i in range(width):
                out[i] = 0
            return
        headers = scratch_width(width) // HEADER_INPUTS
        panel = panels + token // PANEL * words
        unpacked = scratch + thread * panel_words(scratch_width(width))
        _unpack_scales(number, panel, headers, unpacked, PREFETCH_WORDS)
        _unpack_codes(number, panel + headers * header_words, width // GROUP, unpacked, PREFETCH_WORDS)
        for i in range(0, width, 4):
            group = unpacked + (i // GROUP * UNPACKED_LINES * PANEL + token % PANEL)
            step = i // 4 % STEPS
            is_second = step >= STEPS // 2
            scale = as_floats(group)[(SECOND if is_split and is_second else SCALES) * PANEL]
            offset = as_floats(group)[SECOND * PANEL] if has_offsets else 0.0
            shift = limit + (0 if is_second else 128) if step % (STEPS // 2) < winograd_steps else 0
            for byte in range(4):
                code = as_bytes(group + (BYTES + step) * PANEL)[byte] - shift & 255
                out[i + byte] = (scale * (int32(code) - zero_point) + offset) * factor[0]

    return Kernels(multiply, embed)
