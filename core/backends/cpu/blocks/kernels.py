"""The kernels of each encoding, which are compiled only for those that a model has.

A few rows are bound by memory, and unpack the codes in registers. For more, a chunk of the panel is unpacked into the
thread's scratch, where it stays in the L1 cache while all the tiles read it.
"""

import functools
from typing import Any, NamedTuple

from numba import int32, types
from numba.core import cgutils

from heddle.core.backends.cpu.blocks.activations import GROUP, RECORD_WORDS, STEPS, WINOGRAD_STEPS
from heddle.core.backends.cpu.blocks.encoding import SECTION_GROUPS, SECTION_INPUTS, BlockEncoding
from heddle.core.backends.cpu.blocks.tile import (
    BYTES,
    MAX_FUSED_ROWS,
    MAX_ROWS,
    SCALES,
    SECOND,
    UNPACKED_LINES,
    BlockTile,
    Operands,
    PanelReader,
)
from heddle.core.backends.cpu.compiler import Floats, Ints, Kernel, Words
from heddle.core.backends.cpu.linear import locate, panel_words, quantized_words, row_words
from heddle.core.backends.cpu.primitives import as_bytes, as_floats, primitive
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.weights.formats.ggml import TYPES

CHUNK_GROUPS = 2 * SECTION_GROUPS  # unpacked at a time
SCRATCH_WIDTH = CHUNK_GROUPS * GROUP  # an int16 panel of this width has room for them
PREFETCH_WORDS = 3072

# A kernel knows its encoding by its place here, since Numba's cache needs a closure to be of plain numbers.
_ENCODINGS = [BlockEncoding.of(block_format) for block_format in TYPES.values()]


class Kernels(NamedTuple):
    multiply: Kernel
    embed: Kernel


def _of_encoding(emit: Any) -> Any:
    """Make a primitive whose first argument is an encoding's number, which has to be a constant."""

    @primitive(lambda *kinds: types.void(*(types.int64 if k in types.integer_domain else k for k in kinds)))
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
def _fused_tile(builder: Any, encoding: BlockEncoding, rows: Any, operands: Any) -> None:
    BlockTile(builder, encoding, Operands(*cgutils.unpack_tuple(builder, operands)), is_fused=True).emit(rows)


@_of_encoding
def _unpacked_tile(builder: Any, encoding: BlockEncoding, rows: Any, operands: Any) -> None:
    BlockTile(builder, encoding, Operands(*cgutils.unpack_tuple(builder, operands)), is_fused=False).emit(rows)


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
        """Multiply a row group by a panel of `words`, chunk after chunk. The tiles share the prefetching."""
        first, rows, index, column = locate(task, counts, outputs)
        stride, out_stride = quantized_words(width), row_words(outputs)
        groups = width // GROUP
        section = panels + index * words
        a = quantized + first * stride
        c = out + (first * out_stride + column)
        addend, addend_stride = as_floats(section + (words - PANEL)), 0  # the biases, and later C itself
        unpacked = scratch + thread * panel_words(SCRATCH_WIDTH)
        is_fused = rows <= MAX_FUSED_ROWS
        chunk = SECTION_GROUPS if is_fused else CHUNK_GROUPS
        tiles = -(-rows // MAX_ROWS)
        height, taller_tiles = divmod(rows, tiles)
        prefetch_step = code_words if tiles == 1 else (header_words // SECTION_GROUPS + code_words) // tiles + 1
        for start in range(0, groups, chunk):
            count = min(chunk, groups - start)
            codes = section + header_words
            for group in range(0, count, SECTION_GROUPS):
                size = min(SECTION_GROUPS, count - group)
                into = unpacked + group * UNPACKED_LINES * PANEL
                _unpack_scales(number, section, into, section + PREFETCH_WORDS)
                section = section + header_words
                if not is_fused:
                    _unpack_codes(number, section, size, into)
                section = section + size * code_words
            ahead = codes + PREFETCH_WORDS if is_fused else section
            low = 0
            for tile in range(tiles):
                size = height + (tile < taller_tiles)
                left = a + (low * stride + start * RECORD_WORDS), stride
                right = codes, unpacked, count
                result = addend + low * addend_stride, addend_stride, c + low * out_stride, out_stride
                operands = (*left, *right, *result, ahead, prefetch_step)
                if is_fused:
                    _fused_tile(number, size, operands)
                else:
                    _unpacked_tile(number, size, operands)
                low += size
                ahead = ahead + count * prefetch_step
            addend, addend_stride = c, out_stride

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
        section = panels + token // PANEL * words
        unpacked = scratch + thread * panel_words(SCRATCH_WIDTH)
        for i in range(0, width, 4):
            if i % SECTION_INPUTS == 0:
                codes = section + header_words
                _unpack_scales(number, section, unpacked, section + PREFETCH_WORDS)
                _unpack_codes(number, codes, min(SECTION_GROUPS, (width - i) // GROUP), unpacked)
                section = codes + SECTION_GROUPS * code_words
            group = unpacked + (i % SECTION_INPUTS // GROUP * UNPACKED_LINES * PANEL + token % PANEL)
            step = i // 4 % STEPS
            is_second = step >= STEPS // 2
            scale = as_floats(group)[(SECOND if is_split and is_second else SCALES) * PANEL]
            offset = as_floats(group)[SECOND * PANEL] if has_offsets else 0.0
            shift = limit + (0 if is_second else 128) if step % (STEPS // 2) < winograd_steps else 0
            for byte in range(4):
                code = as_bytes(group + (BYTES + step) * PANEL)[byte] - shift & 255
                out[i + byte] = (scale * (int32(code) - zero_point) + offset) * factor[0]

    return Kernels(multiply, embed)
