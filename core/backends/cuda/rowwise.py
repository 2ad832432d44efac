"""The kernels that take one row at a time."""

import triton
import triton.language as tl

from heddle.core.backends.cuda.gpu import let_next_start, take_turn
from heddle.core.backends.cuda.matrix import row_of


@triton.jit(do_not_specialize=["first", "count"])
def embed(
    tokens: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    BITS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The table has `count` tokens from `first` on. Any other token gets zeros."""
    let_next_start(EARLY)
    take_turn(EARLY)
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    if token < 0:
        token = tl.load(drawn - 1 - token)
    token -= first
    held = column < tl.where((token >= 0) & (token < count), WIDTH, 0)
    tl.store(
        out + row * WIDTH + column,
        row_of(table, groups, token, column, held, count, WIDTH, BITS, SIZE) * scale,
        column < WIDTH,
    )


@triton.jit
def norm(
    x: tl.tensor,
    add: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`x`, the sum of all layers so far, stays float32."""
    let_next_start(EARLY)
    column = tl.arange(0, BLOCK)
    inside, place = column < WIDTH, tl.program_id(0) * WIDTH + column
    gains = tl.load(gain + column, inside)
    take_turn(EARLY)
    values = tl.load(x + place, inside, 0.0)
    if add is not None:
        values += tl.load(add + place, inside, 0.0)
        tl.store(x + place, values, inside)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    if bias is not None:
        values += tl.load(bias + column, inside)
    tl.store(out + place, values, inside)
