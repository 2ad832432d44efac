"""Which part of a model each tensor-parallel rank holds."""

from msgspec import Struct, structs

from heddle.core.models.config import ModelConfig

# Wide axes are split at multiples of one of these, so that no rank pads a matrix or splits a quantization group.
ALIGNMENTS = 128, 32


class Shard(Struct, frozen=True):
    """A rank's part of each axis that is split. Each field has the name of the axis's size in ModelConfig."""

    heads: range
    kv_heads: range
    intermediate_size: range
    moe_intermediate_size: range
    vocab_size: range

    def local_config(self, whole: ModelConfig) -> ModelConfig:
        """The model's config as this rank sees it."""
        return structs.replace(whole, **{name: len(getattr(self, name)) for name in self.__struct_fields__})


def shard_of(config: ModelConfig, rank: int, ranks: int) -> Shard:
    """Works for any number of ranks up to the number of query heads."""
    heads, kv_heads = _shard_heads(config, rank, ranks)
    return Shard(
        heads=heads,
        kv_heads=kv_heads,
        intermediate_size=_aligned_part(config.intermediate_size, rank, ranks),
        moe_intermediate_size=_aligned_part(config.moe_intermediate_size, rank, ranks),
        vocab_size=_aligned_part(config.vocab_size, rank, ranks),
    )


def part_of(size: int, index: int, parts: int) -> range:
    """One of `parts` neighbouring ranges that cover `size`, as even as can be."""
    return range(_ceil_div(size * index, parts), _ceil_div(size * (index + 1), parts))


def _shard_heads(config: ModelConfig, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and KV heads.

    A rank takes whole KV heads with their query heads. Where there are more ranks than KV heads, several ranks each
    hold a copy of one KV head and divide its query heads.
    """
    queries_per_kv = config.heads // config.kv_heads
    if ranks <= config.kv_heads:
        kv_heads = part_of(config.kv_heads, rank, ranks)
        return range(kv_heads.start * queries_per_kv, kv_heads.stop * queries_per_kv), kv_heads
    kv_head = rank * config.kv_heads // ranks
    peers = part_of(ranks, kv_head, config.kv_heads)
    queries = part_of(queries_per_kv, rank - peers.start, len(peers))
    first_query = kv_head * queries_per_kv
    return range(first_query + queries.start, first_query + queries.stop), range(kv_head, kv_head + 1)


def _aligned_part(size: int, index: int, parts: int) -> range:
    alignment = _alignment(size, parts)
    units = part_of(_ceil_div(size, alignment), index, parts)
    return range(units.start * alignment, min(units.stop * alignment, size))


def _alignment(size: int, parts: int) -> int:
    """The largest that keeps the parts even, or within an eighth of that."""
    for alignment in ALIGNMENTS:
        if size % (alignment * parts) == 0 or size >= 8 * alignment * parts:
            return alignment
    return 1


def _ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)
