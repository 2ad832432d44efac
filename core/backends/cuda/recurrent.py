"""Launches the recurrent layers' kernels."""

import torch

from heddle.core.backends.base import Batch, Capacity, RecurrentWeights
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.cache_layout import PageLayout
from heddle.core.models.config import ModelConfig, RecurrentConfig


def piece_words(config: RecurrentConfig) -> int:
    """The float32 words that a piece of state takes. Each piece begins at a multiple of 16 bytes."""
    return -(-config.piece_values // 4) * 4


class RecurrentOps:
    """A CUDA graph holds the launches, so whatever differs between steps is read from buffers that `prepare` fills."""

    def __init__(
        self, gpu: Gpu, config: ModelConfig, capacity: Capacity, layout: PageLayout, block_tables: torch.Tensor
    ) -> None:
        """`config` is this rank's. `block_tables` is int32 [group, slot, index]; STATE and SNAPSHOT are groups."""

    def use_cache(self, pool: torch.Tensor) -> None:
        """`pool` is float32 [page, word]. It has one page during the warm-up, whose batch has no spans."""

    def prepare(self, batch: Batch) -> None:
        """Called before each step, outside its graph, once the block tables and the batch's copies are launched."""

    def load(self, config: RecurrentConfig, layer: int, weights: RecurrentWeights) -> object:
        raise NotImplementedError

    def linear_attention(self, qkvz: torch.Tensor, steps: torch.Tensor, layer: object) -> torch.Tensor:
        """The inputs are float32, with rows of padding after the spans'. The result has the GPU's dtype."""
        raise NotImplementedError

    def short_conv(self, bcx: torch.Tensor, layer: object) -> torch.Tensor:
        raise NotImplementedError
