"""The layout of the paged KV cache, and how kernels are told of a layer and of a step's queries.

Keys and values are stored as bfloat16 panels, so that attention runs on the matmul tile with no repacking. For each
layer and KV head, a page holds the keys as one panel [dim / 2][32 positions], and then the values as panels [dim /
32][16 pairs of positions][32]. In MLA it holds only keys, which are the latent and then the rotary part.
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
# starts, and for an encoder the length of its text.
FIRST_ROW, LENGTH, POSITION, TABLE_START, TEXT_LENGTH, BLOCK_WORDS = range(6)
QueryBlock = tuple[int, int, int, int, int]

# A layer's constants, which are too many for a kernel's arguments. An address is 0 where the layer has no such array.
LAYER = np.dtype(
    [
        ("cache", "i8"),  # the address of its part of the first page
        ("page_words", "i8"),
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
def panel_set_words(dim: int) -> int:
    """The size of one KV head's keys in a page, and also of its values."""
    return pair_count(dim) * PAGE_SIZE


def _layer_words(config: AttentionConfig) -> int:
    return (1 if config.latent else 2 * config.kv_heads) * panel_set_words(config.head_dim)


def layout_of(config: ModelConfig, rank: int, ranks: int) -> PageLayout:
    """A page is never an even number of memory pages, or a head's pages would compete for the same CPU cache sets."""
    layout = page_layout(config, rank, ranks, _layer_words, piece_words)
    size = padded(layout.size, LANES)
    return replace(layout, size=size if size % (2 * MEMORY_PAGE_WORDS) else size + MEMORY_PAGE_WORDS)
