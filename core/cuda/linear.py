"""Matrix products whose bits do not depend on the batch.

Each output has one accumulator, which takes its terms in rising order, 16 to an instruction. So the tile's shape
changes no bit, and is chosen for speed alone. cuBLAS is not used because it splits the sum for some numbers of rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from heddle.core.cuda.gpu import Gpu, let_next_start, take_turn
from heddle.core.cuda.tiles import Tile, tile_for


class Matrix(NamedTuple):
    weights: torch.Tensor  # [outputs, inputs]. If gated, each gate's row is followed by the row that it gates.
    bias: torch.Tensor | None
    gated: bool


def multiply(gpu: Gpu, x: torch.Tensor, matrix: Matrix, tile: Tile | None = None) -> torch.Tensor:
    """A gated product has 16 bits, since it only feeds another. Any other is float32."""
    rows, (outputs, inputs) = len(x), matrix.weights.shape
    out = gpu.empty(rows, outputs // 2) if matrix.gated else gpu.empty(rows, outputs, dtype=torch.float32)
    tile = tile or tile_for(gpu, rows, outputs)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    main = triton.next_power_of_2(tile.outputs + 1) // 2  # Triton's blocks are powers of two
    copied = gpu.copies_tiles and inputs % 8 == 0

    def source(tensor: torch.Tensor, count: int) -> torch.Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, [count, tile.depth]) if copied and count else tensor

    gpu.launch(
        _multiply,
        (min(tiles, gpu.processors) if tile.persistent else tiles,),
        source(x, tile.rows),
        source(matrix.weights, main),
        source(matrix.weights, tile.outputs - main),
        matrix.bias,
        out,
        rows,
        out.shape[1],
        inputs,
        ROWS=tile.rows,
        MAIN=main,
        REST=tile.outputs - main,
        DEPTH=tile.depth,
        GATED=matrix.gated,
        COPIED=copied,
        PERSISTENT=tile.persistent and copied,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    main_weights: tl.tensor,
    rest_weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    COPIED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Neighbouring tiles share their weights, so that memory is read once and the cache serves the others."""
    row_tiles, outputs = tl.cdiv(rows, ROWS), width * (1 + GATED)
    take_turn(EARLY)
    tiles = row_tiles * tl.cdiv(outputs, MAIN + REST)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        row, output = tile % row_tiles * ROWS, tile // row_tiles * (MAIN + REST)
        main, rest = tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, REST if REST else 1), tl.float32)
        for term in range(0, inputs, DEPTH):
            left = _block(x, row, rows, term, inputs, ROWS, DEPTH, COPIED)
            right = _block(main_weights, output, outputs, term, inputs, MAIN, DEPTH, COPIED)
            main = tl.dot(left, right.T, main, input_precision="ieee")
            if REST:
                more = _block(rest_weights, output + MAIN, outputs, term, inputs, REST, DEPTH, COPIED)
                rest = tl.dot(left, more.T, rest, input_precision="ieee")
        let_next_start(EARLY and not PERSISTENT)
        _store(main, bias, out, row, rows, output, width, ROWS, MAIN, GATED)
        if REST:
            _store(rest, bias, out, row, rows, output + MAIN, width, ROWS, REST, GATED)


@triton.jit
def _block(
    source: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    first_term: tl.tensor,
    inputs: tl.tensor,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    COPIED: tl.constexpr,
) -> tl.tensor:
    """Zeros lie beyond the matrix."""
    if COPIED:
        block = source.load([first, first_term])
    else:
        row, term = first + tl.arange(0, SIZE)[:, None], first_term + tl.arange(0, DEPTH)[None, :]
        block = tl.load(source + row.to(tl.int64) * inputs + term, (row < count) & (term < inputs), 0.0)
    return block


@triton.jit
def _store(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    row, column = first_row + tl.arange(0, ROWS)[:, None], first + tl.arange(0, OUTPUTS)[None, :]
    if bias is not None:
        sums += tl.load(bias + column, column < width * (1 + GATED))
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, OUTPUTS // 2, 2)))
        sums, column = gate * tl.sigmoid(gate) * up, first // 2 + tl.arange(0, OUTPUTS // 2)[None, :]
    tl.store(out + row * width + column, sums, (row < rows) & (column < width))
