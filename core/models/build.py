"""Which model a shape calls for."""

from heddle.core.backends.base import Ops
from heddle.core.distributed.group import Group
from heddle.core.models.config import Architecture
from heddle.core.models.decoder import Decoder
from heddle.core.models.encoder import Encoder
from heddle.core.weights.source import Weights


def model_of(shape: Architecture, weights: Weights, ops: Ops, group: Group) -> Decoder | Encoder:
    return (Encoder if shape.encoding else Decoder)(shape, weights, ops, group.rank, group.size)
