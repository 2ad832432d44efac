"""Matrix products whose bits do not depend on the batch.

Each output has one accumulator, which takes its terms in rising order, 16 to an instruction. So the tile's shape
changes no bit, and is chosen for speed alone. cuBLAS is not used because it splits the sum for some numbers of rows.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from heddle.core.backends.cuda.gpu import Gpu, let_next_start, take_turn
from heddle.core.backends.cuda.matrix import Matrix, block_of, product, reordered
from heddle.core.backends.cuda.tiles import Tile, tile_for


def multiply(
    gpu: Gpu,
    x: torch.Tensor,
    matrix: Matrix,
    changes: torch.Tensor | None = None,
    adapters: torch.Tensor | None = None,
    tile: Tile | None = None,
) -> torch.Tensor:
    """An activated product has 16 bits, since it only feeds another. Any other is float32.

    `changes` are added to the rows that have one of the `adapters`.
    """
    x, rows, (outputs, inputs) = reordered(x, matrix), len(x), matrix.shape
    out = gpu.empty(rows, outputs >> matrix.gated, dtype=None if matrix.activation else torch.float32)
    tile = tile or tile_for(gpu, rows, outputs, "quantized" if matrix.size else "plain")
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    main = triton.next_power_of_2(tile.outputs + 1) // 2  # Triton's blocks are powers of two
    copied = gpu.copies_tiles and inputs % 8 == 0 and matrix.bits == 16
    persistent = tile.persistent and copied and changes is None

    def source(tensor: torch.Tensor, count: int) -> torch.Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, [count, tile.depth]) if copied and count else tensor

    gpu.launch(
        _multiply,
        (min(tiles, gpu.processors) if persistent else tiles,),
        source(x, tile.rows),
        source(matrix.weights, main),
        source(matrix.weights, tile.outputs - main),
        matrix.groups,
        matrix.bias,
        changes,
        adapters,
        out,
        rows,
        out.shape[1],
        inputs,
        ROWS=tile.rows,
        MAIN=main,
        REST=tile.outputs - main,
        DEPTH=tile.depth,
        COPIED=copied,
        PERSISTENT=persistent,
        **matrix.constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    main_weights: tl.tensor,
    rest_weights: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    changes: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    DEPTH: tl.constexpr,
    COPIED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
    TERMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Neighbouring tiles share their weights, so that memory is read once and the cache serves the others."""
    row_tiles, outputs = tl.cdiv(rows, ROWS), width * (1 + GATED)
    take_turn(EARLY)
    tiles = row_tiles * tl.cdiv(outputs, MAIN + REST)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        first, output = tile % row_tiles * ROWS, tile // row_tiles * (MAIN + REST)
        main, rest = tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, REST if REST else 1), tl.float32)
        row = first + tl.arange(0, ROWS)[:, None]
        if BITS < 16:
            own = output + tl.arange(0, MAIN)[:, None]
            main = product(
                x, row, row < rows, main_weights, groups, own, own < outputs, outputs, inputs, 0, BITS, SIZE, EVEN
            )
        else:
            for term in range(0, inputs, DEPTH):
                left = _block(x, first, rows, term, inputs, ROWS, DEPTH, COPIED)
                right = _block(main_weights, output, outputs, term, inputs, MAIN, DEPTH, COPIED)
                main = tl.dot(left, right.T, main, input_precision="ieee")
                if REST:
                    more = _block(rest_weights, output + MAIN, outputs, term, inputs, REST, DEPTH, COPIED)
                    rest = tl.dot(left, more.T, rest, input_precision="ieee")
        let_next_start(EARLY and not PERSISTENT)
        finish(main, bias, changes, adapters, out, row, row < rows, output, width, GATED, TERMS)
        if REST:
            finish(rest, bias, changes, adapters, out, row, row < rows, output + MAIN, width, GATED, TERMS)


@triton.jit
def _block(
    source: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    term: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COPIED: tl.constexpr,
) -> tl.tensor:
    if COPIED:
        block = source.load([first, term])
    else:
        row = first + tl.arange(0, ROWS)[:, None]
        block = block_of(source, row, row < count, term, inputs, DEPTH)
    return block


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor,
    changes: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = sums.shape[1]
    column, outputs, up = first + tl.arange(0, OUTPUTS)[None, :], width * (1 + GATED), 1.0
    if bias is not None:
        sums += tl.load(bias + column, column < outputs)
    if GATED:
        sums, up = tl.split(tl.reshape(sums, (sums.shape[0], OUTPUTS // 2, 2)))
        column = first // 2 + tl.arange(0, OUTPUTS // 2)[None, :]
    if changes is not None:
        own, changed = changes + row * outputs + column, (tl.load(adapters + row, live, -1) >= 0) & (column < width)
        sums += tl.load(own, changed, 0.0)
        if GATED:
            up += tl.load(own + width, changed, 0.0)
    if TERMS is not None:
        slope, square = sums, sums * sums
        if TERMS[1] != 0:
            high = tl.fma(tl.fma(square, TERMS[4], TERMS[3]), square, TERMS[2])
            slope *= tl.fma(tl.fma(high, square, TERMS[1]), square, TERMS[0])
        sums = sums * tl.sigmoid(slope) * up
    tl.store(out + row * width + column, sums, live & (column < width))
