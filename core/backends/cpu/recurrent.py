"""Records the recurrent layers' kernel calls."""

import numpy as np

from heddle.core.backends.base import Batch, Capacity, RecurrentWeights
from heddle.core.backends.cpu.buffers import Buffer, BufferPool
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.packing import Packer
from heddle.core.cache_layout import PageLayout
from heddle.core.models.config import RecurrentConfig


def piece_words(config: RecurrentConfig) -> int:
    return config.piece_values


class RecurrentOps:
    def __init__(
        self,
        capacity: Capacity,
        layout: PageLayout,
        block_tables: np.ndarray,
        buffers: BufferPool,
        packer: Packer,
        threads: int,
        norm_eps: float,
    ) -> None:
        pass

    def use_cache(self, cache: np.ndarray) -> None:
        pass

    def prepare(self, batch: Batch) -> None:
        pass

    def load(self, config: RecurrentConfig, layer: int, weights: RecurrentWeights) -> object:
        raise NotImplementedError

    def linear_attention(self, table: CallTable, qkvz: Buffer, steps: Buffer, layer: object) -> Buffer:
        raise NotImplementedError

    def short_conv(self, table: CallTable, bcx: Buffer, layer: object) -> Buffer:
        raise NotImplementedError
