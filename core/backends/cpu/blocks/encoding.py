"""How a GGUF type lies in a panel, in as many bits as in its file.

A line is a word for each of the panel's 32 outputs. A section is eight groups of 32 inputs, or fewer at the end. It
begins with a header, which is a stream of bits with the units and the multiples of its `Scaling`, and goes on with each
group's codes. After the sections comes a line of biases.

A step is four inputs, whose codes are in the four bytes of a word. Codes are cut into planes of 8, 4, 2 or 1 bits, the
lowest first, and a plane of n bits has n lines, so that a shift and a mask give any step's part of it.
"""

import math
from typing import NamedTuple

from heddle.core.backends.cpu.blocks.activations import GROUP, MAX_INT8, STEPS, SUMS_IN_HALVES, RowFormat
from heddle.core.backends.cpu.form import ARM_DOT_PRODUCTS, FORM, SPARE_ADDERS, VNNI
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.weights.blocks import BlockFormat, Scaling

SECTION_GROUPS = 8
SECTION_INPUTS = SECTION_GROUPS * GROUP


class BlockEncoding(NamedTuple):
    bits: int
    scaling: Scaling
    levels: tuple[int, ...] = ()  # the integer for which each code stands, if there is a codebook
    level_unit: float = 1  # what a level of 1 is in that codebook

    @classmethod
    def of(cls, block_format: BlockFormat) -> "BlockEncoding | None":
        """None if this processor has no tile for the format."""
        if not block_format.scaling:
            return None
        encoding = cls(block_format.bits, block_format.scaling)
        if codebook := block_format.codebook:
            divisor = math.gcd(*codebook.levels)
            levels = tuple(level // divisor for level in codebook.levels)
            encoding = encoding._replace(levels=levels, level_unit=codebook.unit * divisor / 128)
        is_narrow = encoding.largest < 64  # more would saturate on x86 without VNNI
        return encoding if VNNI or ARM_DOT_PRODUCTS or (is_narrow and FORM.name != "portable") else None

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Each one's lowest bit, which is also its first line in the group, and its number of bits."""
        sizes = [size for size in (8, 4, 2, 1) if self.bits & size]
        return [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    @property
    def largest(self) -> int:
        """Of the unsigned bytes that the tile multiplies."""
        return max(self.levels) - min(self.levels) if self.levels else 2**self.bits - 1

    @property
    def parts(self) -> int:
        """The scales in a group."""
        return GROUP // self.scaling.group_size

    @property
    def zero_point(self) -> int:
        """Codes that have a minimum get a zero point too where their sum would overflow an int16 without one."""
        if self.scaling.has_minimums:
            overflows = SUMS_IN_HALVES and 2 * STEPS * self.largest * MAX_INT8 >= 2**15
            return 2 ** (self.bits - 1) if overflows else 0
        return -min(self.levels) if self.levels else self.scaling.zero_point

    @property
    def is_signed(self) -> bool:
        """ARM's bytes are both signed, so there the tile itself takes the zero point from codes that fill a byte."""
        return ARM_DOT_PRODUCTS and self.largest > MAX_INT8

    @property
    def uses_winograd(self) -> bool:
        """It narrows the activations' range by that of a code. K-quants can spare that: ggml gives their activations
        only one scale for each 256. With VNNI, those that have minimums have no zero point to correct for."""
        return SPARE_ADDERS and VNNI and self.scaling.has_minimums and self.scaling.multiple_bits > 0

    @property
    def row_format(self) -> RowFormat:
        limit = (255 - self.largest) // 2 if self.uses_winograd else MAX_INT8
        return RowFormat(limit, 0 if self.is_signed else self.zero_point, self.parts == 2)

    @property
    def header_fields(self) -> list[int]:
        """Their bits. The scales' units and multiples come first, and then any minimums' in the same way."""
        scaling = self.scaling
        scales = SECTION_GROUPS * self.parts
        if scaling.multiple_bits:
            fields = [scaling.unit_bits, *[scaling.multiple_bits] * scales]
        else:
            fields = [scaling.unit_bits] * scales
        return fields * (1 + scaling.has_minimums)

    @property
    def header_lines(self) -> int:
        return -(-sum(self.header_fields) // 32)

    def panel_words(self, width: int) -> int:
        return (-(-width // SECTION_INPUTS) * self.header_lines + width // GROUP * self.bits + 1) * PANEL
