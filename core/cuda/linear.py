"""Matrix products whose bits do not depend on the batch.

Each output has one accumulator, which takes its terms in rising order, 16 to an instruction. So the tile's shape changes
no bit, and is chosen for speed alone. cuBLAS is not used because it splits the sum for some numbers of rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from heddle.core.cuda.gpu import Gpu, let_next_start, take_turn


class Matrix(NamedTuple):
    weights: torch.Tensor  # [outputs, inputs]. If gated, each gate's row is followed by the row that it gates.
    bias: torch.Tensor | None
    gated: bool


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    persistent: int = 0
    ahead: int = 0
    soon: bool = False


def tile_for(gpu: Gpu, rows: int, outputs: int) -> Tile:
    if rows <= 32:
        return Tile(max(16, triton.next_power_of_2(rows)), 32, 256, 4, 4)
    if rows <= 128:
        return Tile(64, 64, 128, 4, 4)
    return (
        Tile(128, 128, 64, 4, 3, gpu.generation >= 9)
        if outputs < 8192
        else Tile(128, 256, 64, 8, 3, gpu.generation >= 9)
    )


def multiply(gpu: Gpu, x: torch.Tensor, matrix: Matrix, tile: Tile | None = None) -> torch.Tensor:
    """A gated product has 16 bits, since it only feeds another. Any other is float32."""
    rows, (outputs, inputs) = len(x), matrix.weights.shape
    out = gpu.empty(rows, outputs // 2) if matrix.gated else gpu.empty(rows, outputs, dtype=torch.float32)
    tile = tile or tile_for(gpu, rows, outputs)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    tma = tile.tma and inputs % 8 == 0
    gpu.launch(
        _multiply,
        (min(tiles, tile.persistent * gpu.processors) if tile.persistent else tiles,),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if tma else x,
        TensorDescriptor.from_tensor(matrix.weights, [tile.outputs, tile.depth]) if tma else None,
        matrix.weights,
        matrix.bias,
        out,
        rows,
        out.shape[1],
        inputs,
        min(tile.ahead, inputs // (32 * tile.warps // tile.outputs or 1) // 8 * 8),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        GATED=matrix.gated,
        PERSISTENT=bool(tile.persistent),
        THREADS=32 * tile.warps,
        SOON=tile.soon,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows", "ahead"])
def _multiply(
    x: tl.tensor,
    blocks: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ahead: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    THREADS: tl.constexpr,
    SOON: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row_tiles, outputs = tl.cdiv(rows, ROWS), width * (1 + GATED)
    if SOON:
        let_next_start(EARLY)
    if EARLY:
        if ahead > 0:
            thread = tl.arange(0, THREADS)
            output = tl.minimum(tl.program_id(0) // row_tiles * OUTPUTS + thread % OUTPUTS, outputs - 1)
            start = weights + output.to(tl.int64) * inputs + thread // OUTPUTS * ahead
            tl.inline_asm_elementwise(
                "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
                "=r,l,r",
                [start, 2 * ahead],
                tl.int32,
                False,
                1,
            )
    take_turn(EARLY)
    if PERSISTENT:
        for tile in tl.range(tl.program_id(0), row_tiles * tl.cdiv(outputs, OUTPUTS), tl.num_programs(0), flatten=True):
            _tile(tile, x, blocks, weights, bias, out, rows, width, inputs, ROWS, OUTPUTS, DEPTH, GATED, False)
    else:
        _tile(tl.program_id(0), x, blocks, weights, bias, out, rows, width, inputs, ROWS, OUTPUTS, DEPTH, GATED, EARLY)


@triton.jit
def _tile(
    tile,
    x,
    blocks,
    weights,
    bias,
    out,
    rows,
    width,
    inputs,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    EARLY: tl.constexpr,
):
    row_tiles, outputs = tl.cdiv(rows, ROWS), width * (1 + GATED)
    first_row, first_output = tile % row_tiles * ROWS, tile // row_tiles * OUTPUTS
    row, output = first_row + tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    if blocks is None:
        term = tl.arange(0, DEPTH)[None, :]
        left = x + row[:, None] * inputs + term
        right = weights + tl.minimum(output, outputs - 1)[:, None].to(tl.int64) * inputs + term
        for done in range(0, inputs, DEPTH):
            a = tl.load(left + done, (row[:, None] < rows) & (term < inputs - done), 0.0)
            b = tl.load(right + done, term < inputs - done, 0.0)
            sums = tl.dot(a, b.T, sums, input_precision="ieee")
    else:
        for done in range(0, inputs, DEPTH):
            sums = tl.dot(x.load([first_row, done]), blocks.load([first_output, done]).T, sums, input_precision="ieee")
    let_next_start(EARLY)
    if bias is not None:
        sums += tl.load(bias + output, output < outputs)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (ROWS, OUTPUTS // 2, 2)))
        column = first_output // 2 + tl.arange(0, OUTPUTS // 2)[None, :]
        tl.store(
            out + row[:, None] * width + column, gate * tl.sigmoid(gate) * up, (row[:, None] < rows) & (column < width)
        )
    else:
        tl.store(
            out + row[:, None] * outputs + output[None, :], sums, (row[:, None] < rows) & (output[None, :] < outputs)
        )
