"""Which part of a model each rank holds."""

from msgspec import Struct, structs

from heddle.core.models.config import ModelConfig

GRAINS = 128, 32  # wide layers are cut at multiples of one of these, so that no rank pads or splits a group


class Shard(Struct, frozen=True):
    heads: range
    kv_heads: range
    inner: range
    expert_inner: range
    vocab_size: range

    def shape(self, whole: ModelConfig) -> ModelConfig:
        """The model as this rank sees it."""
        return structs.replace(whole, **{name: len(getattr(self, name)) for name in self.__struct_fields__})


def shard_of(shape: ModelConfig, rank: int, ranks: int) -> Shard:
    """Any number of ranks up to the number of heads.

    A rank takes whole key heads with their query heads. Where there are more ranks than key heads, several ranks each
    hold a copy of one key head and divide its query heads.
    """
    share = shape.heads // shape.kv_heads
    if ranks <= shape.kv_heads:
        kv_heads = part_of(shape.kv_heads, rank, ranks)
        heads = range(kv_heads.start * share, kv_heads.stop * share)
    else:
        head = rank * shape.kv_heads // ranks
        peers = part_of(ranks, head, shape.kv_heads)
        own = part_of(share, rank - peers.start, len(peers))
        kv_heads, heads = range(head, head + 1), range(head * share + own.start, head * share + own.stop)
    widths = shape.inner, shape.expert_inner, shape.vocab_size
    return Shard(heads, kv_heads, *(_grained(width, rank, ranks) for width in widths))


def part_of(size: int, index: int, parts: int) -> range:
    """One of `parts` neighbouring ranges, as even as can be."""
    return range(-(-size * index // parts), -(-size * (index + 1) // parts))


def _grained(size: int, index: int, parts: int) -> range:
    grain = next((grain for grain in GRAINS if size >= 8 * grain * parts or size % (grain * parts) == 0), 1)
    part = part_of(-(-size // grain), index, parts)
    return range(part.start * grain, min(part.stop * grain, size))
