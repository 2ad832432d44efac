"""The kernels that take one row at a time."""

import triton
import triton.language as tl

from heddle.core.cuda.gpu import let_next_start, take_turn


@triton.jit(do_not_specialize=["first", "count"])
def embed(
    tokens: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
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
    held = tl.where((token >= 0) & (token < count), WIDTH, 0)
    values = tl.load(table + token.to(tl.int64) * WIDTH + column, column < held, 0.0)
    tl.store(out + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def norm(
    x: tl.tensor,
    add: tl.tensor,
    gain: tl.tensor,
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
    tl.store(out + place, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, inside)
