"""Which model a shape calls for."""

from heddle.core.backends.base import Ops
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import ModelConfig
from heddle.core.models.decoder import Decoder
from heddle.core.models.encoder import Encoder
from heddle.core.weights.source import Weights


def model_of(shape: ModelConfig, weights: Weights, ops: Ops, group: ProcessGroup) -> Decoder | Encoder:
    return (Encoder if shape.pooler else Decoder)(shape, weights, ops, group.rank, group.size)
