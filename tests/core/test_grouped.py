"""Products with quantized weights, against the same weights widened and multiplied by PyTorch."""

import pytest
import torch

from heddle.core.cpu.buffers import Count
from heddle.core.cpu.table import Table
from heddle.core.cpu.team import Team
from heddle.core.cuda import linear, matrix
from heddle.core.cuda.gpu import Gpu
from heddle.core.weights.grouped import Grouped, laid_out
from support import TRITON_DEVICE, open_backend

LAYOUTS = [(4, 16, 48), (4, 32, 288), (4, 128, 384), (8, 16, 80), (8, 64, 320)]  # bits, a group's inputs, all inputs


@pytest.fixture(scope="module")
def on_cpu(heddle_toy):
    recorder = open_backend(heddle_toy).recorder

    def multiply(rows, parts):
        recorder.table, count = Table(), Count(len(rows))
        count.set(len(rows))
        (x := recorder.buffer(count, rows.shape[1])).tensor().copy_(rows)
        product = recorder.linear(x, recorder.matrix(parts))
        recorder.table.replay(Team(1).run)
        return product.tensor().clone()

    return multiply


def on_gpu(rows, parts):
    gpu = Gpu(torch.device(TRITON_DEVICE))
    return linear.multiply(
        gpu, rows.to(gpu.device, gpu.dtype), matrix.upload(gpu, laid_out(parts), None, None, 1)
    ).cpu()


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def multiply(request, on_cpu):
    return on_cpu if request.param == "cpu" else on_gpu


def random_weights(bits, size, inputs, seed=0, shuffled=False):
    """As a Grouped, and in float64."""
    source = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**bits, (37, inputs), generator=source, dtype=torch.uint8)
    scales, zeros = torch.randn(2, 37, inputs // size, generator=source)
    scales, zeros = scales / 2**bits, zeros + 2 ** (bits - 1)
    groups = (torch.randperm(inputs, generator=source) if shuffled else torch.arange(inputs)) // size
    return Grouped(codes, scales, -scales * zeros, groups, bits), (codes - zeros[:, groups]).double() * scales[
        :, groups
    ]


def assert_product(multiply, parts, wide, limit=5e-3):
    rows = torch.randn(70, wide.shape[1], generator=torch.Generator().manual_seed(1))
    many, expected = multiply(rows, parts), rows.double() @ wide.T
    assert (many - expected).norm() / expected.norm() < (6e-4 if multiply is not on_gpu else limit)
    for count in (1, 2, 4, 5):
        few = multiply(rows[:count], parts)
        assert torch.allclose(few, many[:count], atol=1e-4)
        assert (multiply, TRITON_DEVICE) == (on_gpu, "cpu") or torch.equal(few, many[:count])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_layout_multiplies_rightly_with_the_same_bits_for_few_rows_and_many(multiply, layout):
    weights, wide = random_weights(*layout)
    assert laid_out([weights]).size == layout[1]
    assert_product(multiply, [weights], wide)


@pytest.mark.parametrize("columns", [slice(None), slice(100, 777)], ids=["whole", "a rank's"])
def test_shuffled_groups_stay_packed(multiply, columns):
    weights, wide = random_weights(4, 128, 1024, shuffled=True)
    assert laid_out([weights[:, columns]]).bits == 4
    assert_product(multiply, [weights[:, columns]], wide[:, columns])


def test_parts_in_different_formats_share_the_finer_or_are_widened(on_cpu):
    four, eight, shuffled = (
        random_weights(4, 32, 256),
        random_weights(8, 16, 256, 1),
        random_weights(4, 32, 256, 2, True),
    )
    for (other, wide), bits in (eight, 8), (shuffled, 16), ((eight[1].float(), eight[1]), 16):
        assert laid_out([four[0], other]).bits == bits
        assert_product(on_cpu, [four[0], other], torch.cat([four[1], wide]))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("count", [1, 8])
def test_the_extremes_do_not_saturate(on_cpu, bits, count):
    """All codes at either end, against rows of one sign; and one group that has all of a row's length."""
    width, top = 8192, 2**bits - 1
    codes = torch.tensor([[top], [0], [top], [0]], dtype=torch.uint8).expand(4, width)
    scales = torch.ones(4, width // 32)
    scales[2:, 1:] = 0
    weights = Grouped.in_order(codes, scales, scales * torch.tensor([[0], [-top], [0], [-top]]), bits)
    wide = torch.tensor([[top], [-top], [top], [-top]]) * scales.repeat_interleave(32, 1)
    for row in torch.ones(width), -torch.ones(width), wide[2], torch.eye(1, width)[0] * 1e6:
        torch.testing.assert_close(
            on_cpu(row.expand(count, -1), [weights]), row.expand(count, -1) @ wide.T, rtol=4e-3, atol=0
        )
