"""The layout of the paged KV cache, and how kernels are told of a layer and of a step's queries.

Keys and values are panels of integers, so that attention runs on the matmul's tile with no repacking. For each layer
and KV head, a page holds the keys as one panel [dim / 2][32 positions][2], then a tail with each position's scales, and
then the values as panels [dim / 32][16 pairs of positions][32][2]. With VNNI, 8-bit keys are [dim / 4][32][4] and
unsigned. In MLA a page has no values, and its keys are the latent and then the rotary part.
"""

import numpy as np
from msgspec.structs import replace

from heddle.core.backends.cpu.compiler import shared
from heddle.core.backends.cpu.linear import pair_count
from heddle.core.backends.cpu.memory import padded
from heddle.core.backends.cpu.primitives import record_reader
from heddle.core.backends.cpu.recurrent import piece_words
from heddle.core.backends.cpu.vectors import LANES
from heddle.core.cache_layout import PageLayout, page_layout
from heddle.core.models.config import AttentionConfig, ModelConfig
from heddle.core.plan import PAGE_SIZE

MEMORY_PAGE_WORDS = 1024

# A query block is consecutive tokens of a sequence. It never crosses a multiple of this, so it lies in one page and no
# two blocks share a word.
QUERY_BLOCK = 16

# A query block's fields: its first row in the batch, its length, its first position, where its slot's block table
# starts, the end of the text or image that it attends to in both directions or 0, and its LoRA adapter or -1.
FIRST_ROW, LENGTH, POSITION, TABLE_START, TWO_WAY_END, ADAPTER, BLOCK_WORDS = range(7)
QueryBlock = tuple[int, int, int, int, int, int]

# The offsets of the tail's lines. Only 16-bit keys have Winograd corrections.
KEY_SCALES, VALUE_SCALES, CORRECTIONS = (line * PAGE_SIZE for line in range(3))

# A layer's constants, which are too many for a kernel's arguments. An address is 0 where the layer has no such array.
LAYER = np.dtype(
    [
        ("cache", "i8"),  # the address of its part of the first page
        ("page_words", "i8"),
        ("bits", "i8"),
        ("score", "i8"),  # these two are the addresses of `TileKernels`
        ("add_values", "i8"),
        ("factors", "i8"),  # the address of those that balance its channels
        ("is_probing", "i8"),  # the address of a flag
        ("block_tables", "i8"),  # the address of its group's
        ("kv_heads", "i8"),
        ("queries_per_kv", "i8"),
        ("dim", "i8"),
        ("value_dim", "i8"),  # less than `dim` only in MLA
        ("window", "i8"),
        ("stores_keys", "i8"),  # else it reads another layer's
        ("value_norm", "i8"),
        ("rotary_pairs", "i8"),
        ("rotary_stride", "i8"),
        ("qk_norm", "i8"),  # these three are the addresses of an `AttentionLayer`'s
        ("key_offsets", "i8"),
        ("sinks", "i8"),
        ("scaling_period", "i8"),  # these two are a `QueryScaling`'s, or 0
        ("scaling_beta", "f4"),
        ("scale", "f4"),
        ("norm_eps", "f4"),
    ],
    align=True,
)
layer_at = record_reader(LAYER)


@shared
def panel_set_words(dim: int, bits: int) -> int:
    """The size of one KV head's keys in a page, and also of its values."""
    return pair_count(dim) * PAGE_SIZE * bits // 16


@shared
def tail_words(bits: int) -> int:
    return CORRECTIONS + (PAGE_SIZE if bits == 16 else 0)


@shared
def head_words(dim: int, bits: int, has_values: bool = True) -> int:
    """The size of one KV head in a page."""
    return (1 + has_values) * panel_set_words(dim, bits) + tail_words(bits)


def layout_of(config: ModelConfig, rank: int, ranks: int) -> PageLayout:
    """A page is never an even number of memory pages, or a head's pages would compete for the same CPU cache sets."""

    def layer_words(layer: AttentionConfig) -> int:
        return layer.kv_heads * head_words(layer.head_dim, config.kv_bits, not layer.latent)

    layout = page_layout(config, rank, ranks, layer_words, piece_words)
    size = padded(layout.size, LANES)
    return replace(layout, size=size if size % (2 * MEMORY_PAGE_WORDS) else size + MEMORY_PAGE_WORDS)
