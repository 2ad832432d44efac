"""What a layer needs to load its weights."""

from heddle.core.backends.base import Ops
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.config import ModelConfig
from heddle.core.weights.source import ShardedAxis, Weights


class LoadContext:
    """The whole model's config, and this rank's part of each axis that tensor parallelism splits."""

    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, rank: int, ranks: int) -> None:
        self.config = config
        self.weights = weights
        self.ops = ops
        self.rank = rank
        self.ranks = ranks
        shard = shard_of(config, rank, ranks)
        self.query_axis = ShardedAxis(config.heads, shard.heads, config.head_dim)
        self.kv_axis = ShardedAxis(config.kv_heads, shard.kv_heads, config.head_dim)
        self.mlp_axis = ShardedAxis(config.intermediate_size, shard.intermediate_size)
        self.expert_axis = ShardedAxis(config.moe_intermediate_size, shard.moe_intermediate_size)
        self.vocab_axis = ShardedAxis(config.vocab_size, shard.vocab_size)
