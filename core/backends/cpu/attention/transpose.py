"""Makes MLA's values from its keys, in scratch. The cost is shared by all the query heads of a job."""

from typing import Any

from llvmlite import ir
from numba import types

from heddle.core.backends.cpu.compiler import Words, routine
from heddle.core.backends.cpu.linear import pair_count
from heddle.core.backends.cpu.primitives import I16, I32, I64, primitive
from heddle.core.backends.cpu.tile import PANEL
from heddle.core.backends.cpu.vectors import LANES

SIDE = LANES // 2  # a vector holds this many quads, each two dimensions of two positions


def _shuffle(builder: Any, x: Any, y: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(indices))(indices))


@primitive(lambda source, out: types.void(source, out))
def _transpose_quads(builder: Any, source: Any, out: Any) -> None:
    """Transpose a square of quads, whose rows are a panel's line apart, and each quad within itself."""
    quads, shorts = ir.VectorType(I64, SIDE), ir.VectorType(I16, 4 * SIDE)

    def line(base: Any, index: int, kind: Any) -> Any:
        return builder.bitcast(builder.gep(base, [I64(index * PANEL)]), kind.as_pointer())

    rows = [builder.load(line(source, index, quads), align=4) for index in range(SIDE)]
    for distance in 4, 2, 1:
        lower = [at + SIDE - distance if at & distance else at for at in range(SIDE)]
        upper = [at + distance for at in lower]
        rows = [
            _shuffle(builder, rows[index & ~distance], rows[index | distance], upper if index & distance else lower)
            for index in range(SIDE)
        ]
    within = [4 * quad + at for quad in range(SIDE) for at in (0, 2, 1, 3)]
    for index, row in enumerate(rows):
        row = builder.bitcast(row, shorts)
        builder.store(_shuffle(builder, row, row, within), line(out, index, shorts), align=4)


@routine
def values_from_keys(keys: Words, dim: int, values: Words) -> None:
    """Lay out the first `dim` dimensions of a page's keys as its values would be."""
    for panel in range(0, pair_count(dim) * PANEL, 2 * SIDE * PANEL):
        for square in range(4):
            row, column = square // 2, square % 2
            source = keys + (panel + row * SIDE * PANEL + column * LANES)
            _transpose_quads(source, values + (panel + column * SIDE * PANEL + row * LANES))
