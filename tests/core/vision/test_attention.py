"""A tower's attention on the CPU, against PyTorch's in float64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from heddle.core.vision.cpu import CpuTowerKernels


@pytest.mark.parametrize(("rows", "is_masked"), [(1, False), (77, False), (1100, False), (1100, True)])
def test_it_is_accurate_in_pieces_however_the_channels_are_scaled(rows, is_masked):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, rows, 17, 24).transpose(2, 3)
    sizes = 4096.0 ** torch.rand(17, 1, 24).mul(2).sub(1)
    query[..., 5] = 0
    heads = query / sizes, key * sizes, value * sizes
    mask = torch.rand(1, 1, 1, rows) < 0.7 if is_masked else None
    pauses = []
    kernels = CpuTowerKernels(2)
    kernels.begin(lambda: pauses.append(1))
    found = kernels.attend(*heads, mask, 0.3).transpose(1, 2)
    expected = scaled_dot_product_attention(*(each.double() for each in heads), mask, scale=0.3)
    assert ((found - expected) / sizes).abs().max() < 2e-3
    assert len(pauses) > 1
