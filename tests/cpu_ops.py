"""Runs a few `Ops` on given rows, on the CPU's kernels and on the reference back end."""

import torch

from heddle.core.backends.base import Capacity
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.recorder import Recorder
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.reference.ops import ReferenceOps
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import AttentionConfig, LayerConfig, ModelConfig

CAPACITY = Capacity(context=4096, slots=4, rows=1400, pages=400)
SMALL_ATTENTION = AttentionConfig(heads=1, kv_heads=1, head_dim=16, scale=1.0)


def random_rows(rows, width, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def config_of(*mixers):
    layers = [LayerConfig(mixer) for mixer in mixers or [SMALL_ATTENTION]]
    return ModelConfig(layers=layers, hidden=32, vocab_size=32, context=CAPACITY.context)


class Both:
    """A model is a function of the `Ops` and of some rows, which returns rows."""

    def __init__(self, config, threads=2, bits=16):
        group = ProcessGroup(RankPlacement())
        self.pool = ThreadPool(threads)
        self.cpu = Recorder(config, CAPACITY, self.pool, group, bits)
        self.cpu.allocate_cache(CAPACITY.pages)
        self.reference = ReferenceOps(config, CAPACITY, group)
        self.reference.cache.allocate(CAPACITY.pages)

    def run(self, model, batch, *inputs):
        return self.on_cpu(model, batch, *inputs), self.on_reference(model, batch, *inputs)

    def on_cpu(self, model, batch, *inputs):
        cpu = self.cpu
        cpu.table = CallTable()
        buffers = [cpu.buffers.take(cpu.layout.token_count, rows.shape[1]) for rows in inputs]
        out = model(cpu, *buffers)
        out.keep_floats()
        cpu.layout.block_tables.extend(batch)
        cpu.prepare(batch)
        for buffer, rows in zip(buffers, inputs, strict=True):
            buffer.tensor().copy_(rows)
        cpu.table.replay(self.pool.run)
        return out.tensor().clone()

    def on_reference(self, model, batch, *inputs):
        self.reference.cache.prepare(batch)
        return model(self.reference, *(rows.clone() for rows in inputs))
