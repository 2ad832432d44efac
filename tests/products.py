"""Fixtures that multiply rows by one matrix, on the CPU's kernels and on Triton's."""

import pytest
import torch

from heddle.core.backends.base import Capacity
from heddle.core.backends.cpu.buffers import RowCount
from heddle.core.backends.cpu.recorder import Recorder
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.cuda import linear, matrix
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.hf_config import read_model_config
from heddle.core.weights.grouped import laid_out
from support import TRITON_DEVICE


@pytest.fixture(scope="module")
def on_cpu(heddle_toy):
    pool = ThreadPool(1)

    def multiply(rows, parts, bits=16, max_weight_bits=16):
        config = read_model_config(heddle_toy)
        group = ProcessGroup(RankPlacement(), "cpu")
        recorder = Recorder(config, Capacity(32, 1, 1, 1), pool, group, bits)
        count = RowCount(len(rows))
        count.set(len(rows))
        x = recorder.buffers.take(count, rows.shape[1])
        x.tensor().copy_(rows)
        product = recorder.linear(x, recorder.packer.requantized(recorder.matrix(parts), max_weight_bits))
        recorder.table.replay(pool.run)
        return product.tensor().clone()

    return multiply


def on_gpu(rows, parts):
    gpu = Gpu(torch.device(TRITON_DEVICE))
    weights = matrix.upload(gpu, laid_out(parts), None, None, 1)
    return linear.multiply(gpu, rows.to(gpu.device, gpu.dtype), weights).cpu()


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def multiply(request, on_cpu):
    return on_cpu if request.param == "cpu" else on_gpu


def assert_product(multiply, parts, dequantized, limit=5e-3):
    rows = torch.randn(70, dequantized.shape[1], generator=torch.Generator().manual_seed(1))
    many = multiply(rows, parts)
    expected = rows.double() @ dequantized.T
    assert (many - expected).norm() / expected.norm() < (6e-4 if multiply is not on_gpu else limit)
    for count in (1, 2, 4, 5, 8, 9, 13):
        few = multiply(rows[:count], parts)
        assert torch.allclose(few, many[:count], atol=1e-4)
        assert (multiply, TRITON_DEVICE) == (on_gpu, "cpu") or torch.equal(few, many[:count])
