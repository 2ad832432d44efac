"""The CPU's attention with each option that a layer may have, against the reference back end's."""

import itertools

import pytest
import torch
from cpu_ops import CAPACITY, Both, config_of, random_rows
from msgspec.structs import replace

from heddle.core.backends.base import AttentionLayer, Batch, Span
from heddle.core.backends.cpu.attention import tasks
from heddle.core.backends.cpu.attention.kv_cache import layout_of
from heddle.core.cache_layout import cache_groups
from heddle.core.models.config import AttentionConfig, LatentConfig, QueryScaling, RopeConfig
from heddle.core.plan import PAGE_SIZE, TableUpdate, pages_for

LENGTH = 1100
CUTS = [0, 1, 2, 15, 33, 34, 255, 256, 257, 511, 512, 513, 530, 700, 701, 1023, 1024, 1027, 1099, LENGTH]
NANS = 0x7FC07FC0
STALE_PAGE = CAPACITY.pages - 1


def attention(heads, kv_heads, dim, pairs, gap=0, **options):
    rope = RopeConfig(tuple(0.9**pair for pair in range(pairs)), 1.1, gap)
    return AttentionConfig(heads=heads, kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5, rope=rope, **options)


def latent(heads, rank, rotary_dim, **options):
    config = LatentConfig(rank=rank, query_rank=None, nope_dim=16, value_dim=16)
    return attention(heads, 1, rank + rotary_dim, rotary_dim // 2, latent=config, **options)


GLOBAL = attention(4, 1, 512, 64, gap=192, qk_norm=True, value_norm=True)
LOCAL = attention(4, 2, 256, 128, window=300, qk_norm=True, value_norm=True)
MODELS = {
    "shared keys": [LOCAL, GLOBAL, replace(LOCAL, kv_layer=0), replace(GLOBAL, kv_layer=1)],
    "sinks": [attention(4, 2, 64, 32, window=128, sinks=True), attention(2, 2, 64, 32, sinks=True)],
    "odd sizes": [attention(19, 1, 20, 3, query_scaling=QueryScaling(0.3, 100)), attention(3, 3, 6, 0, window=1)],
    "latent": [latent(20, 512, 64), latent(3, 24, 6, query_scaling=QueryScaling(0.3, 100))],
    "latent with many heads": [latent(128, 32, 8)],
}


def widths_of(config):
    if config.latent:
        rank = config.latent.rank
        return [config.heads * (config.head_dim - rank), config.heads * rank, config.head_dim]
    return [(config.heads + (2 * config.kv_heads if config.kv_layer is None else 0)) * config.head_dim]


def layer_model(config, index, only_logit_rows):
    def model(ops, *inputs):
        def vector(size, mean):
            return ops.norm_weight(mean + 0.3 * random_rows(1, size, seed=index)[0])

        norm_size = config.latent.rank if config.latent else (1 + (config.kv_layer is None)) * config.head_dim
        norm = vector(norm_size, 1) if config.qk_norm or config.latent else None
        layer = AttentionLayer(config, index, norm, sinks=vector(config.heads, 4) if config.sinks else None)
        rotate = ops.rotate_and_store_latent if config.latent else ops.rotate_and_store
        return ops.attend(rotate(*inputs, layer), layer, only_logit_rows)

    return model


class Layers:
    """Attention layers, each with inputs of its own, over a cache that is full of NaN."""

    def __init__(self, config, threads):
        self.mixers = mixers = list(config.attention_layers.values())
        self.windows = cache_groups(config).windows
        self.both = Both(config, threads)
        self.both.cpu.cache[:] = NANS
        self.inputs = [
            [random_rows(LENGTH, width, seed=10 * index + at) for at, width in enumerate(widths_of(config))]
            for index, config in enumerate(mixers)
        ]

    def tables(self, span, shared=0):
        """The first `shared` positions are in slot 0's pages. Behind a window, the entries are stale."""
        count = pages_for(LENGTH)
        for group, window in enumerate(self.windows):
            owners = [0 if index < shared // PAGE_SIZE else span.slot for index in range(count)]
            pages = [(owner * len(self.windows) + group) * count + index for index, owner in enumerate(owners)]
            stale = max(0, span.start + 1 - (window or LENGTH)) // PAGE_SIZE
            yield TableUpdate(span.slot, 0, [STALE_PAGE - span.slot] * stale + pages[stale:], group)

    def run(self, spans, shared=0, on_reference=False, logit_indices=()):
        rows = [position for _, start, length in spans for position in range(start, start + length)]
        tables = [table for span in spans for table in self.tables(span, shared)]
        batch = Batch([0] * len(rows), spans, list(logit_indices), tables)
        run = self.both.on_reference if on_reference else self.both.on_cpu
        outputs = [
            run(layer_model(config, index, bool(logit_indices)), batch, *(each[rows] for each in inputs))
            for index, (config, inputs) in enumerate(zip(self.mixers, self.inputs, strict=True))
        ]
        return torch.cat(outputs, 1)


def model_config(mixers, kv_cache_dtype):
    return replace(config_of(*mixers), kv_cache_dtype=kv_cache_dtype)


@pytest.fixture(scope="module", params=[*MODELS, "sinks in int8", "odd sizes in int8"])
def config(request):
    name, _, kv_cache_dtype = request.param.partition(" in ")
    return model_config(MODELS[name], kv_cache_dtype or "auto")


@pytest.fixture(scope="module")
def whole(config):
    return Layers(config, threads=1).run([Span(0, 0, LENGTH)])


def test_it_errs_by_no_more_than_the_bits_of_its_cache_explain(config, whole):
    expected = Layers(config, threads=1).run([Span(0, 0, LENGTH)], on_reference=True)
    assert ((whole - expected).norm(dim=1) / expected.norm(dim=1)).max() < (2**-10 if config.kv_bits == 16 else 2**-5)


def test_the_bits_are_the_same_in_chunks_that_many_threads_share_and_no_stale_page_is_read(config, whole):
    layers = Layers(config, threads=5)
    for start, end in itertools.pairwise(CUTS):
        assert torch.equal(layers.run([Span(1, 0, 3), Span(0, start, end - start)])[3:], whole[start:end])


def test_sequences_with_a_common_prefix_get_the_bits_that_each_gets_alone(config, whole):
    layers = Layers(config, threads=3)
    layers.run([Span(0, 0, 1030)])
    layers.run([Span(1, 992, 35), Span(2, 992, 8)], shared=992)
    together = layers.run([Span(0, 1030, 1), Span(1, 1027, 2), Span(2, 1000, 1)], shared=992)
    assert torch.equal(together, whole[[1030, 1027, 1028, 1000]])


def test_logit_rows_alone_get_the_bits_that_they_get_among_all_rows(config, whole):
    rows = [0, 5, 6, 9, 31, 32, 310, 530, 543, 699]
    assert torch.equal(Layers(config, threads=2).run([Span(0, 0, 700)], logit_indices=rows), whole[rows])


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_no_sum_overflows_when_every_position_has_the_same_weight_and_the_largest_value(kv_cache_dtype):
    layers = Layers(model_config([attention(4, 1, 32, 0)], kv_cache_dtype), threads=1)
    [[qkv]] = layers.inputs
    qkv[:, :128] = 0
    qkv[:, -32:] = value = torch.tensor([3.0, -3.0] * 16)
    assert torch.allclose(layers.run([Span(0, 0, LENGTH)]), value.repeat(4), rtol=2e-3)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("column", [130, 170], ids=["key", "value"])
def test_a_nan_reaches_the_positions_that_attend_to_it_and_no_others(kv_cache_dtype, column):
    layers = Layers(model_config([attention(4, 1, 32, 16, window=20)], kv_cache_dtype), threads=1)
    clean = layers.run([Span(0, 0, 100)])
    layers.inputs[0][0][37, column] = torch.nan
    actual = layers.run([Span(0, 0, 100)])
    assert actual[37:57].isnan().all()
    assert torch.equal(actual[:37], clean[:37])
    assert torch.equal(actual[57:], clean[57:])


def tasks_of(blocks, tables, threads, heads=4, window=2**40):
    planned = tasks.Tasks(tasks.TaskShape(1, heads, 512, 512, window), torch.tensor(tables).numpy(), 16, threads)
    planned.set(blocks)
    return planned


@pytest.mark.parametrize(("heads", "position"), [(4, 9000), (128, 100), (128, 200_000)])
def test_one_token_with_one_kv_head_is_a_task_for_every_thread(heads, position):
    assert tasks_of([(0, 1, position, 0, 0, -1)], [0], threads=8, heads=heads).jobs[0] >= 8


@pytest.mark.parametrize(
    ("kv_heads", "positions", "count"), [(4, 8000, 64), (8, 8000, 128), (4, 1000, 8), (8, 1000, 16)]
)
def test_one_token_on_32_threads_is_a_task_for_each_partition_of_each_kv_head(kv_heads, positions, count):
    shape = tasks.TaskShape(kv_heads, 4, 128, 128, window=2**40)
    planned = tasks.Tasks(shape, torch.tensor([0]).numpy(), max_rows=16, threads=32)
    planned.set([(0, 1, positions - 1, 0, 0, -1)])
    assert kv_heads * planned.jobs[0] == count


def test_sequences_are_bundled_by_their_windows_first_page_and_not_by_a_stale_one():
    blocks = [(0, 1, 70, 0, 0, -1), (1, 1, 71, 3, 0, -1)]
    assert tasks_of(blocks, [1, 5, 6, 2, 5, 7], threads=1, heads=1, window=32).jobs[0] == 1
    assert tasks_of(blocks, [1, 4, 6, 1, 5, 7], threads=1, heads=1, window=32).jobs[0] == 2


@pytest.mark.parametrize(("mixer", "dtype"), [(latent(128, 512, 64), "auto"), (GLOBAL, "auto"), (LOCAL, "int8")])
def test_a_page_holds_little_more_than_its_numbers(mixer, dtype):
    config = model_config([mixer] * 8, dtype)
    assert 32 * layout_of(config, 0, 1).size <= 1.04 * 8 * PAGE_SIZE * mixer.cached_values * config.kv_bits
