"""A vision tower's kernels on a CPU. Its attention runs in integers too, unless it is masked or very long."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import nn

from heddle.core.backends.base import Batch, Capacity
from heddle.core.backends.cpu.eager import EagerAttention, EagerKernels
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.transformers.packed import PackedWeight
from heddle.core.cache_layout import cache_groups
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import AttentionConfig, LayerConfig, ModelConfig
from heddle.core.plan import pages_for
from heddle.core.vision.kernels import PIECE_ROWS, TowerKernels

# Of one call of the attention kernels.
MAX_ROWS = 2**14  # over all its heads
MAX_HEADS = 16
TINY = 1e-20  # the size of a channel of zeros

ACTIVATION_MODULES = "transformers.activations", "torch.nn.modules.activation"
GRAIN_VALUES = 2**15  # PyTorch gives a thread no fewer
VECTOR_VALUES = 64  # a multiple of what its vector loops take at once


class CpuTowerKernels(TowerKernels):
    def __init__(self, threads: int) -> None:
        pool = ThreadPool(threads)
        super().__init__(EagerKernels(pool, 16, PIECE_ROWS))  # a tower is bound by arithmetic, so it keeps 16 bits
        self._attention_for = functools.cache(functools.partial(_UnmaskedAttention, pool))

    def compile(self, model: nn.Module) -> None:
        """So that no stream waits for Numba, which would look like a hang."""
        for weight in model.parameters():
            if isinstance(weight, PackedWeight):
                self.kernels.multiply(torch.zeros(1, weight.loaded.inputs), weight.loaded.matrix, None)
        self._attention_for(2, 1.0)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        images, heads, rows, dim = query.shape
        if mask is not None or rows > MAX_ROWS or dim % 2 or not query.shape == key.shape == value.shape:
            return super().attend(query, key, value, mask, scale)
        out = query.new_empty(images, rows, heads, dim)
        step = max(1, min(MAX_HEADS, MAX_ROWS // rows, self.piece_scores // rows**2))
        for image, first in itertools.product(range(images), range(0, heads, step)):
            piece = image, slice(first, first + step)
            self._attention_for(dim, scale)(query[piece], key[piece], value[piece], out.transpose(1, 2)[piece])
            self.pause()
        return out


def make_activations_exact(model: nn.Module) -> None:
    """So that they give the same bits on any number of threads."""
    for module in model.modules():
        if type(module).__module__ in ACTIVATION_MODULES and not list(module.parameters()):
            module.forward = functools.partial(_on_whole_vectors, module.forward)


def _on_whole_vectors(activation: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Behind a thread's last whole vector PyTorch runs scalar code, whose `exp` and `tanh` round differently."""
    threads = torch.get_num_threads()
    counts = range(2, min(threads, x.numel() // GRAIN_VALUES) + 1)
    torch.set_num_threads(max((count for count in counts if x.numel() % (count * VECTOR_VALUES) == 0), default=1))
    try:
        return activation(x.contiguous())
    finally:
        torch.set_num_threads(threads)


class _UnmaskedAttention:
    """To the kernels each head is a text of an encoder that has one head, so a call may take any number of them."""

    def __init__(self, pool: ThreadPool, head_dim: int, scale: float) -> None:
        layer = LayerConfig(AttentionConfig(heads=1, kv_heads=1, head_dim=head_dim, scale=scale))
        config = ModelConfig(layers=[layer], hidden=head_dim, vocab_size=1, context=MAX_ROWS, is_encoder=True)
        capacity = Capacity(context=MAX_ROWS, slots=MAX_HEADS, rows=MAX_ROWS, pages=pages_for(MAX_ROWS) + MAX_HEADS)
        self._groups = cache_groups(config)
        self._attention = EagerAttention(config, capacity, pool, ProcessGroup(RankPlacement()))
        self._attention.allocate(capacity.pages)
        self._prepared_for = 0, 0

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
        """All are [head, row, dim]. Integers that share a scale need channels of one size, so those are balanced."""
        self._prepare(*queries.shape[:2])
        query_sizes, key_sizes, value_sizes = map(_channel_sizes, (queries, keys, values))
        key_factors = query_sizes.sqrt() / key_sizes.sqrt()
        balanced = queries / key_factors, keys * key_factors, values / value_sizes
        sums = self._attention.attend(0, [each.flatten(0, 1)[:, None] for each in balanced], None)
        torch.mul(sums.view(queries.shape), value_sizes, out=out)

    def _prepare(self, heads: int, rows: int) -> None:
        if self._prepared_for == (heads, rows):
            return
        batch = Batch()
        pages = itertools.count()
        for head in range(heads):
            batch.add(head, 0, [0] * rows, -1)
            batch.pages += self._groups.fixed_tables(head, rows, pages)
        self._attention.prepare(batch)
        self._prepared_for = heads, rows


def _channel_sizes(heads: torch.Tensor) -> torch.Tensor:
    return torch.maximum(heads.amax(1, keepdim=True), -heads.amin(1, keepdim=True)) + TINY
