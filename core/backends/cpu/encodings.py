"""The formats of a quantized panel. Each says how its lines lie, and emits the LLVM IR that widens them to int16.

For each group of inputs, a panel has a line of 32 header words and then lines of codes. It ends in the usual TAIL. A
fraction is a code as an int16 that stands for a number from -1 to 1, and a header holds what multiplies that.
"""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from heddle.core.backends.cpu.form import SPARE_ADDERS, Form
from heddle.core.backends.cpu.primitives import I16, I32, I64, call
from heddle.core.weights.minifloats import FOUR_BIT_CODEBOOKS, Codebook

# Kernels know an encoding by a number: its bits, plus FLOAT_CODES if its codes are looked up in a codebook, plus
# CODEBOOK_STEP times the place of that codebook among those of 4 bits.
FLOAT_CODES = 32
CODEBOOK_STEP = 64

_I8 = ir.IntType(8)
_TABLE = 16  # the bytes within which x86 looks up and interleaves


class Encoding:
    """Its methods take and return vectors of int16, in which each output has an even and an odd input side by side."""

    groups_per_header = 1

    def __init__(self, form: Form, builder: Any, bits: int) -> None:
        self.form = form
        self.builder = builder
        self.bits = self.number = bits
        self.shorts = ir.VectorType(I16, 2 * form.lanes)
        self.unroll = max(4, 16 // math.gcd(16, bits))  # the pairs to widen in a loop, so that it ends with a line

    def begin(self, number: Any) -> None:
        """Emit what is needed once for a panel."""

    def header(self, words: Any, place: Any) -> Any:
        """What `weights` needs, from the header of which a group has this place."""
        raise NotImplementedError

    def weights(self, header: Any, lines: list[Any], pair: int) -> Any:
        """Widen one of the unrolled pairs, whose codes end in the last of `lines`."""
        raise NotImplementedError

    def _spread(self, words: Any, half: int) -> Any:
        """One half of each word, in both its halves."""
        return self._shuffled(words, words, [at // 2 * 2 + half for at in range(self.shorts.count)])

    def _shuffled(self, first: Any, second: Any, indices: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))

    def _scaled(self, fraction: Any, scale: Any) -> Any:
        """round(fraction * scale / 2**15)"""
        builder = self.builder
        if self.form.name != "portable":
            name = "llvm.x86.avx2.pmul.hr.sw" if self.form.name == "avx2" else "llvm.x86.avx512.pmul.hr.sw.512"
            return call(builder, name, self.shorts, fraction, scale)
        wide = ir.VectorType(I32, self.shorts.count)
        product = builder.mul(builder.sext(fraction, wide), builder.sext(scale, wide))
        return builder.trunc(builder.ashr(builder.add(product, _filled(wide, 2**14)), _filled(wide, 15)), self.shorts)


class _Integers(Encoding):
    """The words' low halves are a stream of bits with the codes of even inputs, signed and lowest first.

    Their high halves are another with those of odd inputs.
    """

    def _fraction(self, lines: list[Any], pair: int) -> Any:
        """The code at the top of an int16, with earlier codes below it."""
        above = -(pair + 1) * self.bits % 16
        shift = _filled(self.shorts, above)
        if above + self.bits <= 16:
            return self.builder.shl(lines[-1], shift)
        if not SPARE_ADDERS:
            return call(self.builder, f"llvm.fshl.v{self.shorts.count}i16", self.shorts, lines[-1], lines[-2], shift)
        # There a double shift would take a product's place. The empty assembly keeps LLVM from making one.
        low = self.builder.lshr(lines[-2], _filled(self.shorts, 16 - above))
        low = self.builder.asm(ir.FunctionType(low.type, [low.type]), "", "=v,0", [low], False)
        return self.builder.or_(self.builder.shl(lines[-1], shift), low)


class Affine(_Integers):
    """A checkpoint's integers. A header is a scale and a centre, and a weight is centre + scale * fraction."""

    def header(self, words: Any, place: Any) -> Any:
        return self._spread(words, 0), self._spread(words, 1)

    def weights(self, header: Any, lines: list[Any], pair: int) -> Any:
        scale, centre = header
        fraction = self.builder.and_(self._fraction(lines, pair), _filled(self.shorts, -(1 << 16 - self.bits)))
        return self.builder.add(self._scaled(fraction, scale), centre)


class Unmasked(_Integers):
    """Our own integers, which take half as many instructions. A header is a scale for each stream.

    The bits below a fraction are not cleared: each code was chosen with those before it in mind.
    """

    def header(self, words: Any, place: Any) -> Any:
        return words

    def weights(self, header: Any, lines: list[Any], pair: int) -> Any:
        return self._scaled(self._fraction(lines, pair), header)


class _Floats(Encoding):
    """A header has the scales of two groups, so the second group has none. Nibbles are looked up in tables of bytes."""

    groups_per_header = 2

    def __init__(self, form: Form, builder: Any, bits: int) -> None:
        super().__init__(form, builder, bits)
        self.number = bits + FLOAT_CODES
        self.bytes = ir.VectorType(_I8, 4 * form.lanes)

    def header(self, words: Any, place: Any) -> Any:
        builder = self.builder
        kind = ir.VectorType(I32, self.form.lanes)
        shift = builder.insert_element(kind(None), builder.trunc(builder.mul(place, I64(16)), I32), I32(0))
        shifted = builder.lshr(builder.bitcast(words, kind), self._shuffled(shift, shift, [0] * kind.count))
        return self._spread(builder.bitcast(shifted, self.shorts), 0)

    def _table(self, entries: Sequence[int]) -> Any:
        return self.bytes([*entries] * (self.bytes.count // _TABLE))

    def _looked_up(self, entries: Any, line: Any, half: int) -> Any:
        """The table's byte for the low or the high nibble of each byte."""
        builder = self.builder
        shifted = builder.bitcast(builder.lshr(line, _filled(self.shorts, 4 * half)), self.bytes)
        nibbles = builder.and_(shifted, _filled(self.bytes, 15))
        return looked_up_nibbles(builder, self.form, entries, nibbles)


class Nibbles(_Floats):
    """An int16 has codes of four pairs: the first two in its bytes' low nibbles, and the others in the high.

    The codebook is chosen at run time, so that one loop serves them all.
    """

    def begin(self, number: Any) -> None:
        builder = self.builder
        chosen = builder.udiv(number, I64(CODEBOOK_STEP))
        self.levels = self.bytes(None)
        for index, codebook in enumerate(FOUR_BIT_CODEBOOKS):
            is_chosen = builder.icmp_unsigned("==", chosen, I64(index))
            self.levels = builder.select(is_chosen, self._table(codebook.levels), self.levels)

    def weights(self, header: Any, lines: list[Any], pair: int) -> Any:
        builder = self.builder
        both = builder.bitcast(self._looked_up(self.levels, lines[-1], pair // 2), self.shorts)
        if pair % 2:
            return self._scaled(builder.and_(both, _filled(self.shorts, -256)), header)
        return self._scaled(builder.shl(both, _filled(self.shorts, 8)), header)


class Fp8(_Floats):
    """E4M3, rewritten so that it has no special cases. Of each 16 bytes, 8 hold one pair and 8 the next.

    A byte's high nibble is the sign and the mantissa. Its low nibble says how many octaves the weight lies below its
    group's largest, and 15 means a zero: an int16 could not tell such a weight from zero anyway.
    """

    # Both factors are negated, since an int16 has -1 as a fraction and not 1.
    _MANTISSAS = tuple(sign * 8 * (8 + mantissa) for sign in (-1, 1) for mantissa in range(8))
    _POWERS = (*(-(2**15 >> octaves) for octaves in range(15)), 0)

    def weights(self, header: Any, lines: list[Any], pair: int) -> Any:
        mantissas = self._looked_up(self._table(self._MANTISSAS), lines[-1], 1)
        tables = (self._table([power >> shift & 255 for power in self._POWERS]) for shift in (0, 8))
        powers = [self._looked_up(table, lines[-1], 0) for table in tables]
        mantissa = self._interleaved(self.bytes(None), mantissas, pair % 2)
        return self._scaled(self._scaled(mantissa, self._interleaved(powers[0], powers[1], pair % 2)), header)

    def _interleaved(self, low: Any, high: Any, half: int) -> Any:
        """The int16 that have these low and high bytes, from one half of each 16."""
        count = self.bytes.count
        places = [at for at in range(count) if at % _TABLE // (_TABLE // 2) == half]
        mixed = self._shuffled(low, high, [index for at in places for index in (at, count + at)])
        return self.builder.bitcast(mixed, self.shorts)


def looked_up_nibbles(builder: Any, form: Form, entries: Any, nibbles: Any) -> Any:
    """Both are vectors of bytes, and the 16 entries are repeated to fill theirs."""
    if form.name != "portable":
        name = "llvm.x86.avx2.pshuf.b" if form.name == "avx2" else "llvm.x86.avx512.pshuf.b.512"
        return call(builder, name, entries.type, entries, nibbles)
    found = entries.type(None)
    for at in map(I32, range(_TABLE)):
        entry = builder.extract_element(entries, builder.extract_element(nibbles, at))
        found = builder.insert_element(found, entry, at)
    return found


def encodings(form: Form, builder: Any) -> list[Encoding]:
    kinds = (Affine, 4), (Affine, 8), (Unmasked, 5), (Unmasked, 10), (Nibbles, 4), (Fp8, 8)
    return [kind(form, builder, bits) for kind, bits in kinds]


def number_of(codebook: Codebook) -> int:
    place = FOUR_BIT_CODEBOOKS.index(codebook) if codebook.bits == 4 else 0
    return codebook.bits + FLOAT_CODES + place * CODEBOOK_STEP


def _filled(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)
