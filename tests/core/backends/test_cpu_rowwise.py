"""The CPU's operations on single rows, each against the reference back end's."""

import pytest
import torch
from cpu_ops import Both, config_of, random_rows

from heddle.core.backends.base import Batch, Span
from heddle.core.models.config import ClampedSwiGLU

ROWS = 5
BATCH = Batch([0] * ROWS, [Span(0, 0, ROWS)], [1, 4])


@pytest.fixture(scope="module")
def both():
    return Both(config_of())


@pytest.mark.parametrize(
    ("activation", "parts"),
    [("sigmoid", 1), ("sigmoid", 2), ("relu2", 1), ("relu2", 2), ("gelu", 2), (ClampedSwiGLU(1.702, 2.0), 2)],
)
def test_an_activation_is_the_references_and_leaves_nothing_in_the_padding_for_a_norm_to_sum(both, activation, parts):
    def model(ops, x):
        matrix = ops.matrix(list(random_rows(parts * 21, 40, seed=1).mul(0.4).chunk(parts)), None, activation)
        return ops.norm(ops.linear(x, matrix), ops.norm_weight(torch.ones(21)), 1e-6)

    torch.testing.assert_close(*both.run(model, BATCH, random_rows(ROWS, 40)), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("factors", [1, 37])
def test_sums_and_products_of_rows_feed_a_matmul(both, factors):
    def model(ops, x, y, z):
        rows = ops.multiply(ops.add(ops.add(x, y, 0.5), None, 3.0), z)
        return ops.linear(rows, ops.matrix([random_rows(9, 37, seed=3)]))

    inputs = random_rows(ROWS, 37), random_rows(ROWS, 37, seed=1), random_rows(ROWS, factors, seed=2)
    torch.testing.assert_close(*both.run(model, BATCH, *inputs), atol=5e-3, rtol=1e-3)


def test_the_soft_cap_is_accurate_from_tiny_logits_to_huge_ones(both):
    logits = torch.logspace(-20, 6, 20_001) * random_rows(ROWS, 20_001).sign()
    logits[0, :3] = torch.tensor([0, torch.inf, torch.nan])
    capped = both.run(lambda ops, x: ops.soft_cap(x, 30.0), BATCH, logits)
    torch.testing.assert_close(*capped, atol=0, rtol=1e-6, equal_nan=True)


def test_logit_rows_are_spread_back_to_their_places(both):
    spread = both.run(lambda ops, x: ops.spread_logit_rows(ops.logit_rows_of(x)), BATCH, random_rows(ROWS, 37))
    assert torch.equal(*spread)
