"""Packs `Minifloats` into panels, as `encodings.py` describes them. A vector has a lane for each output."""

import math
from typing import Any

from llvmlite import ir

from heddle.core.backends.cpu.compiler import Floats, Kernel, Words, inline, routine
from heddle.core.backends.cpu.encodings import FLOAT_CODES, number_of
from heddle.core.backends.cpu.grouped import grouped_words
from heddle.core.backends.cpu.linear import MAX_NORM, MAX_VALUE, panel_words
from heddle.core.backends.cpu.primitives import I16, I32, as_floats, primitive
from heddle.core.backends.cpu.tile import PANEL, TAIL
from heddle.core.backends.cpu.vectors import (
    FLOATS,
    LANES,
    ROUNDER,
    WORDS,
    bits_of,
    from_bits,
    joined,
    lane,
    larger,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    to_floats,
    where,
)
from heddle.core.weights.minifloats import MXFP4

_FP8_NAN = 0x7F
_MXFP4 = number_of(MXFP4)


@inline
def _field(words: Any, first: int, count: int) -> Any:
    return words << 32 - first - count >> 32 - count


@primitive(lambda table, indices: FLOATS(FLOATS, WORDS))
def _looked_up(builder: Any, table: Any, indices: Any) -> Any:
    found = FLOATS.llvm(None)
    for at in map(I32, range(LANES)):
        found = builder.insert_element(found, builder.extract_element(table, builder.extract_element(indices, at)), at)
    return found


@inline
def _fp8_size(words: Any, index: int) -> Any:
    """The magnitude of a word's code."""
    code = _field(words, 8 * index, 7)
    size = where(code < 8, to_floats(code) * 2.0**-9, from_bits((code << 20) + (120 << 23)))
    return where(code == _FP8_NAN, math.nan, size)


@inline
def _fp8_code(words: Any, index: int, factor: float, unit: Any) -> Any:
    size = bits_of(_fp8_size(words, index) * factor)
    octaves = (bits_of(unit) >> 23) - (size >> 23) - 1
    return where(octaves < 15, octaves, 15) + (_field(size, 20, 3) << 4) + (_field(words, 8 * index + 7, 1) << 7)


@primitive(lambda first, second: WORDS(WORDS, WORDS))
def _in_fours(builder: Any, first: Any, second: Any) -> Any:
    """The low halves of four words of the first, then of four of the second, and so on."""
    shorts = ir.VectorType(I16, 2 * LANES)
    order = [side + 2 * (at + i) for at in range(0, LANES, 4) for side in (0, 2 * LANES) for i in range(4)]
    halves = (builder.bitcast(words, shorts) for words in (first, second))
    return builder.bitcast(builder.shuffle_vector(*halves, ir.VectorType(I32, 2 * LANES)(order)), WORDS.llvm)


@inline
def _encoded(words: Any, bits: int, factors: Floats, unit: Any) -> Any:
    """A line of the panel, from a word of each output as the file has it."""
    if bits == 4:  # the second and the fourth code change places with the fifth and the seventh
        differences = words ^ words >> 12
        swapped = (_field(differences, 4, 4) << 4) + (_field(differences, 12, 4) << 12)
        return words ^ swapped ^ swapped << 12
    first = _fp8_code(words, 0, factors[0], unit) + (_fp8_code(words, 1, factors[1], unit) << 8)
    second = _fp8_code(words, 2, factors[2], unit) + (_fp8_code(words, 3, factors[3], unit) << 8)
    return _in_fours(first, second)


@inline
def _row_scale(squares: float, peak: float, encoding: int) -> float:
    """As with int16 weights, the norm and the largest value set it. A power of two keeps MXFP4's weights exact."""
    scale = max(math.sqrt(squares) / MAX_NORM, peak / MAX_VALUE)
    if encoding == _MXFP4:
        scale = 2.0 ** math.ceil(math.log2(scale)) if scale < math.inf else scale
    return scale + 0 * squares  # which carries a NaN along


@routine
def _measure(
    codes: Words,
    scales: Floats,
    factors: Floats,
    groups: int,
    lines: int,
    encoding: int,
    codebook: Floats,
    units: Floats,
    row_scales: Floats,
) -> None:
    """Find each row's scale, and each group's unit: the value of a code whose fraction would be 1."""
    bits = encoding % FLOAT_CODES
    per_word = 32 // bits
    sizes = magnitude(load(codebook))
    squares = splat(1e-36)
    peak = splat(0.0)
    for group in range(groups):
        group_squares = splat(0.0)
        group_peak = splat(0.0)
        for line in range(group * lines, (group + 1) * lines):
            words = load(codes + line * PANEL)
            for index in range(per_word):
                if bits == 4:
                    size = _looked_up(sizes, _field(words, 4 * index, 4))
                else:
                    size = _fp8_size(words, index) * factors[line * per_word + index]
                group_squares = multiply_add(size, size, group_squares)
                group_peak = larger(size, group_peak)
        unit = splat(codebook[LANES]) if bits == 4 else from_bits(bits_of(group_peak) >> 23 << 23) * 2.0
        unit = where(group_peak > 0.0, unit, 0.0)
        store(units + group * PANEL, unit)
        scale = magnitude(load(scales + group * PANEL))
        squares += group_squares * scale * scale
        peak = larger(larger(group_peak, unit * 0.5) * scale, peak)  # so that a header fits into an int16 too
    for i in range(LANES):
        row_scales[i] = _row_scale(lane(squares, i), lane(peak, i), encoding)


@routine
def _write(
    codes: Words,
    scales: Floats,
    factors: Floats,
    groups: int,
    lines: int,
    bits: int,
    units: Floats,
    row_scales: Floats,
    out: Words,
) -> None:
    for group in range(groups):
        unit = load(units + group * PANEL)
        scale = bits_of(load(scales + group * PANEL) * unit / load(row_scales) + ROUNDER)
        header = out + group // 2 * (1 + 2 * lines) * PANEL
        store(header, joined(load(header), scale) if group % 2 else _field(scale, 0, 16))
        for line in range(group * lines, (group + 1) * lines):
            encoded = _encoded(load(codes + line * PANEL), bits, factors + line * 32 // bits, unit)
            store(out + (1 + group // 2 + line) * PANEL, encoded)


@routine
def _transpose(rows: Words, count: int, width: int, out: Words) -> None:
    """Put each of `count` rows into a column of lines, and zeros into the other columns."""
    for row in range(PANEL):
        for i in range(width):
            out[i * PANEL + row] = rows[row * width + i] if row < count else 0


@Kernel
def pack(
    panel: int,
    thread: int,
    data: Words,
    scale_words: Words,
    factors: Floats,
    outputs: int,
    width: int,
    encoding: int,
    group_size: int,
    codebook: Floats,
    panels: Words,
    scratch: Words,
) -> None:
    """Pack a panel of `Minifloats` whose blocks are its groups. FP8's columns are multiplied by the `factors`.

    For 4 bits, `codebook` is the sixteen values and then the unit.
    """
    bits = encoding % FLOAT_CODES
    groups = width // group_size
    lines = group_size * bits // 32  # of a group
    first = panel * PANEL
    codes = scratch + thread * panel_words(width)
    scales = codes + groups * lines * PANEL
    units = as_floats(scales + groups * PANEL)
    _transpose(data + first * groups * lines, outputs - first, groups * lines, codes)
    _transpose(scale_words + first * groups, outputs - first, groups, scales)
    words = grouped_words(width, encoding, group_size)
    out = panels + panel * words
    row_scales = as_floats(out + (words - TAIL * PANEL))
    for at in range(0, PANEL, LANES):
        lane_scales = as_floats(scales + at)
        _measure(codes + at, lane_scales, factors, groups, lines, encoding, codebook, units + at, row_scales + at)
        _write(codes + at, lane_scales, factors, groups, lines, bits, units + at, row_scales + at, out + at)
