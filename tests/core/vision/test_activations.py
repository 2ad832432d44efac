"""A tower's activations on the CPU, which PyTorch computes."""

import functools

import pytest
import torch
from transformers.activations import ACT2FN

from heddle.core.vision.cpu import make_activations_exact


@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "silu", "quick_gelu"])
@pytest.mark.parametrize("shape", [(100, 4304), (101, 3421), (40, 3072)])
def test_the_number_of_threads_changes_no_bit(name, shape, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.set_num_threads(1)
    activation = ACT2FN[name]
    expected = activation(x)
    make_activations_exact(activation)
    for threads in 2, 3, 7, 12:
        torch.set_num_threads(threads)
        assert torch.equal(activation(x), expected)
