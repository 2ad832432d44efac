"""Products with quantized weights, against the same weights widened and multiplied by PyTorch."""

import pytest
import torch
from products import assert_product, multiply, on_cpu  # noqa: F401 (fixtures)

from heddle.core.backends.cpu.linear import MAX_NORM
from heddle.core.weights.grouped import Grouped, laid_out

# ruff: noqa: F811
LAYOUTS = [(4, 16, 48), (4, 32, 288), (4, 128, 384), (8, 16, 80), (8, 64, 320)]  # bits, a group's inputs, all inputs


def random_weights(bits, size, inputs, seed=0, shuffled=False):
    """The same random weights as a Grouped, and dequantized in float64."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**bits, (37, inputs), generator=generator, dtype=torch.uint8)
    scales, zeros = torch.randn(2, 37, inputs // size, generator=generator)
    scales = scales / 2**bits
    zeros = zeros + 2 ** (bits - 1)
    groups = (torch.randperm(inputs, generator=generator) if shuffled else torch.arange(inputs)) // size
    dequantized = (codes - zeros[:, groups]).double() * scales[:, groups]
    return Grouped(codes, scales, -scales * zeros, groups, bits), dequantized


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_layout_multiplies_rightly_with_the_same_bits_for_few_rows_and_many(multiply, layout):
    weights, dequantized = random_weights(*layout)
    assert laid_out([weights]).size == layout[1]
    assert_product(multiply, [weights], dequantized)


@pytest.mark.parametrize("columns", [slice(None), slice(100, 777)], ids=["whole", "a rank's"])
def test_shuffled_groups_stay_packed(multiply, columns):
    weights, dequantized = random_weights(4, 128, 1024, shuffled=True)
    assert laid_out([weights[:, columns]]).bits == 4
    assert_product(multiply, [weights[:, columns]], dequantized[:, columns])


def test_parts_in_different_formats_share_the_finer_or_are_widened(on_cpu):
    four = random_weights(4, 32, 256)
    eight = random_weights(8, 16, 256, 1)
    shuffled = random_weights(4, 32, 256, 2, True)
    for (other, dequantized), bits in (eight, 8), (shuffled, 16), ((eight[1].float(), eight[1]), 16):
        assert laid_out([four[0], other]).bits == bits
        assert_product(on_cpu, [four[0], other], torch.cat([four[1], dequantized]))


@pytest.mark.parametrize("width", [40, 96, 320])
@pytest.mark.parametrize(("bits", "max_weight_bits"), [(10, 16), (5, 16), (10, 5)])
def test_requantized_weights_are_within_half_a_step_and_give_the_same_bits_for_any_rows(
    on_cpu, width, bits, max_weight_bits
):
    weights = torch.randn(37, width, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 37)[:, None]
    rows = torch.cat([torch.eye(width), weights[:27]])
    many = on_cpu(rows, [weights], bits, max_weight_bits)
    half_step = weights.abs().amax(1) / (2 ** min(bits, max_weight_bits) - 1)
    assert 0.5 < ((many[:width] - weights.T).abs() / half_step).max() < 1.25  # the rest is int16's own rounding
    for count in range(1, 28):
        assert torch.equal(on_cpu(rows[-count:], [weights], bits, max_weight_bits), many[-count:])


@pytest.mark.parametrize("width", [1, 31, 30_000])
@pytest.mark.parametrize("bits", [16, 10])
def test_the_integer_product_cannot_overflow(on_cpu, width, bits):
    """Equal rows give the largest dot product that their lengths allow, and a lone value the largest term."""
    rows = torch.stack([torch.ones(width), -torch.ones(width), torch.eye(1, width)[0] * 1e6, torch.zeros(width)])
    many = rows.repeat(5, 1)
    rounding = 2 * width**0.5 / MAX_NORM + 2 ** (1 - bits)
    product = on_cpu(many, [rows], bits)
    expected = many @ rows.T
    peaks = rows.abs().amax(1)
    assert ((product - expected).abs() <= rounding * (expected.abs() + torch.outer(peaks.repeat(5), peaks))).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("count", [1, 20])
def test_the_extremes_do_not_saturate(on_cpu, bits, count):
    """All codes at either end, against rows of one sign; and one group that has all of a row's length."""
    width = 8192
    top = 2**bits - 1
    codes = torch.tensor([[top], [0], [top], [0]], dtype=torch.uint8).expand(4, width)
    scales = torch.ones(4, width // 32)
    scales[2:, 1:] = 0
    weights = Grouped.in_order(codes, scales, scales * torch.tensor([[0], [-top], [0], [-top]]), bits)
    dequantized = torch.tensor([[top], [-top], [top], [-top]]) * scales.repeat_interleave(32, 1)
    for row in torch.ones(width), -torch.ones(width), dequantized[2], torch.eye(1, width)[0] * 1e6:
        torch.testing.assert_close(
            on_cpu(row.expand(count, -1), [weights]), row.expand(count, -1) @ dequantized.T, rtol=4e-3, atol=0
        )
