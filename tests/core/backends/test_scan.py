"""The CPU's recurrent kernels alone, with no matmul around them, against the reference back end's."""

import functools
import itertools
import platform
import random

import numpy as np
import pytest
import torch

from heddle.core.backends.base import MAX_KEPT_INPUTS, Batch, Capacity, RecurrentWeights, Span, StateUpdate
from heddle.core.backends.cpu.recorder import Recorder
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.backends.reference.ops import ReferenceOps
from heddle.core.cache_layout import cache_groups
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import LayerConfig, LinearAttentionConfig, ModelConfig, ShortConvConfig
from heddle.core.plan import SNAPSHOT, STATE, TableUpdate

MIXERS = {
    "delta": LinearAttentionConfig(
        rule="gated_delta", key_heads=2, key_dim=32, value_heads=2, value_dim=64, conv_width=4
    ),
    "odd delta": LinearAttentionConfig(
        rule="gated_delta", key_heads=2, key_dim=19, value_heads=6, value_dim=37, conv_width=2
    ),
    "mamba2": LinearAttentionConfig(
        rule="mamba2",
        key_heads=2,
        key_dim=21,
        value_heads=4,
        value_dim=5,
        conv_width=5,
        conv_bias=True,
        step_limits=(0.05, 2.0),
    ),
    "short conv": ShortConvConfig(channels=300, conv_width=3, bias=True),
    "one tap": ShortConvConfig(channels=7, conv_width=1),
}
LAYERS, SLOTS, LENGTH, STATE_PAGES = 2, 3, 200, 2
CAPACITY = Capacity(context=LENGTH + 32, slots=SLOTS, rows=SLOTS * (LENGTH + 32), pages=200)
GROUP = ProcessGroup(RankPlacement(), "cpu")
each_mixer = pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)
pool_of = functools.cache(ThreadPool)


def input_widths(mixer):
    if isinstance(mixer, ShortConvConfig):
        return [3 * mixer.channels]
    steps = mixer.value_heads * (2 if mixer.rule == "gated_delta" else 1)
    return [2 * (mixer.key_heads * mixer.key_dim + mixer.value_heads * mixer.value_dim), steps]


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_inputs(mixer, count, seed):
    """[position, layer, column]. A few columns are outliers."""
    inputs = 2 * noise(seed, count, LAYERS, sum(input_widths(mixer)))
    inputs[..., ::17] *= 20
    return inputs


def random_weights(mixer, layer):
    if isinstance(mixer, ShortConvConfig):
        bias = noise(layer, mixer.channels) if mixer.bias else None
        return RecurrentWeights(noise(layer, mixer.channels, mixer.conv_width), bias)
    width = mixer.value_heads * mixer.value_dim
    channels = input_widths(mixer)[0] - width
    step_bias, skip = noise(layer, 2, mixer.value_heads)
    return RecurrentWeights(
        noise(layer, channels, mixer.conv_width) / 2,
        noise(layer, channels) if mixer.conv_bias else None,
        decay_rate=-torch.logspace(-3, 1, mixer.value_heads),
        step_bias=step_bias,
        skip=skip if mixer.rule == "mamba2" else None,
        norm=1 + noise(layer, width) / 4,
    )


def model_of(mixer):
    layers = [LayerConfig(mixer)] * LAYERS
    return ModelConfig(layers=layers, hidden=8, vocab_size=8, context=CAPACITY.context, state_pages=STATE_PAGES)


def run_layers(ops, mixer, inputs):
    operation = ops.short_conv if isinstance(mixer, ShortConvConfig) else ops.linear_attention
    layers = [ops.recurrent_layer(mixer, index, random_weights(mixer, index)) for index in range(LAYERS)]
    return [operation(*rows, layer) for rows, layer in zip(inputs, layers, strict=True)]


def expected_outputs(mixer, inputs):
    config = model_of(mixer)
    ops = ReferenceOps(config, CAPACITY, GROUP)
    ops.cache.allocate(CAPACITY.pages)
    tables = cache_groups(config).fixed_tables(0, len(inputs), itertools.count())
    ops.cache.prepare(Batch(spans=[Span(0, 0, len(inputs))], pages=tables))
    return torch.stack(run_layers(ops, mixer, [rows.split(input_widths(mixer), 1) for rows in inputs.unbind(1)]), 1)


class Kernels:
    """The layers on the CPU. Every page holds NaNs until it is written."""

    def __init__(self, mixer, threads=1):
        self.widths = input_widths(mixer)
        self.pool = pool_of(threads)
        self.recorder = recorder = Recorder(model_of(mixer), CAPACITY, self.pool, GROUP, bits=16)
        recorder.allocate_cache(CAPACITY.pages)
        recorder.cache[:] = 0xFFFFFFFF
        count = recorder.layout.token_count
        self.inputs = [[recorder.buffers.take(count, width) for width in self.widths] for _ in range(LAYERS)]
        self.outputs = run_layers(recorder, mixer, self.inputs)
        for output in self.outputs:
            output.keep_floats()

    def run(self, spans, **fields):
        """Each span's outputs, for spans of (slot, start, inputs)."""
        inputs = torch.cat([rows for _, _, rows in spans])
        batch = Batch([0] * len(inputs), [Span(slot, start, len(rows)) for slot, start, rows in spans], **fields)
        batch.pages += [TableUpdate(slot, 0, state_pages(slot), STATE) for slot, _, _ in spans]
        self.recorder.layout.block_tables.extend(batch)
        self.recorder.prepare(batch)
        for buffers, rows in zip(self.inputs, inputs.unbind(1), strict=True):
            for buffer, columns in zip(buffers, rows.split(self.widths, 1), strict=True):
                buffer.tensor()[:] = columns
        self.recorder.table.replay(self.pool.run)
        return torch.stack([output.tensor() for output in self.outputs], 1).split([span.length for span in batch.spans])

    def whole(self, inputs):
        return self.run([(0, 0, inputs)])[0]


def state_pages(number):
    """The slots' states come first, and then the snapshots."""
    return [number + page * CAPACITY.pages // STATE_PAGES for page in reversed(range(STATE_PAGES))]


@each_mixer
def test_the_kernels_compute_what_the_reference_does(mixer):
    inputs = random_inputs(mixer, 150, seed=0)
    torch.testing.assert_close(Kernels(mixer).whole(inputs), expected_outputs(mixer, inputs), rtol=2e-4, atol=2e-4)


@each_mixer
@pytest.mark.parametrize("seed", range(3))
def test_chunks_neighbours_threads_snapshots_and_drafts_change_no_bit(mixer, seed):
    choose = random.Random(seed)
    texts = [random_inputs(mixer, LENGTH, seed=text) for text in range(2)]
    expected = [Kernels(mixer).whole(text) for text in texts]
    kernels = Kernels(mixer, threads=3)
    snapshots = []  # each one's text and position
    running = {}  # by slot: its text, the position of its state, and the positions that are confirmed
    for _ in range(60):
        spans, states, pages, copies, checks = [], {}, [], [], []
        saved_earlier = len(snapshots)
        for slot in choose.sample(range(SLOTS), choose.randint(1, SLOTS)):
            if slot not in running or running[slot][2] == LENGTH or choose.random() < 0.05:
                running[slot] = choose.randrange(len(texts)), 0, 0
                if saved_earlier and choose.random() < 0.7:
                    number = choose.randrange(saved_earlier)
                    text, position = snapshots[number]
                    running[slot] = text, position, position
                    copies += zip(state_pages(SLOTS + number), state_pages(slot), strict=True)
            text, begin, start = running[slot]
            stop = min(LENGTH, start + choose.choice([1, 1, 2, 3, 16, 70, 130]))
            rejected = random_inputs(mixer, choose.choice([0, 0, 1, 15]), seed=99)
            earliest = max(begin, stop + len(rejected) - MAX_KEPT_INPUTS)
            end = choose.choice([earliest, choose.randint(earliest, stop), stop])
            snapshot = 0
            if begin < end < LENGTH and len(snapshots) < 80 and choose.random() < 0.4:
                snapshot = choose.choice([end, choose.randint(begin + 1, end)])
                pages.append(TableUpdate(slot, 0, state_pages(SLOTS + len(snapshots)), SNAPSHOT))
                snapshots.append((text, snapshot))
            spans.append((slot, start, torch.cat([texts[text][start:stop], rejected])))
            states[slot] = StateUpdate(begin, end, snapshot)
            checks.append(expected[text][start:stop])
            running[slot] = text, end, stop
        for outputs, check in zip(kernels.run(spans, states=states, pages=pages, copies=copies), checks, strict=True):
            assert torch.equal(outputs[: len(check)], check)


@each_mixer
def test_a_span_that_leaves_its_state_where_it_was_writes_no_page(mixer):
    kernels = Kernels(mixer)
    inputs = random_inputs(mixer, 9, seed=0)
    kernels.whole(inputs[:5])
    before = kernels.recorder.cache.copy()
    kernels.run([(0, 5, inputs[5:]), (1, 0, inputs)], states={0: StateUpdate(5, 5), 1: StateUpdate(0, 0)})
    assert np.array_equal(kernels.recorder.cache, before)


@each_mixer
def test_a_nan_stays_in_its_own_sequence(mixer):
    kernels = Kernels(mixer)
    inputs = random_inputs(mixer, 9, seed=0)
    expected = kernels.whole(inputs)
    nans = torch.full_like(inputs, torch.nan)
    spoiled, beside = kernels.run([(0, 0, nans), (1, 0, inputs)], states={0: StateUpdate(0, 3)})
    assert spoiled.isnan().all()
    assert torch.equal(beside, expected)
    assert torch.equal(kernels.whole(inputs), expected)


def test_a_state_that_fades_away_holds_no_denormals_and_the_thread_keeps_its_own():
    mixer = MIXERS["delta"]
    kernels = Kernels(mixer)
    kernels.whole(random_inputs(mixer, 4, seed=0))
    for start in range(4, 24):  # zeros add nothing, and one head forgets by a factor of about 1,000 each time
        kernels.run([(0, start, torch.zeros(1, LAYERS, sum(kernels.widths)))])
        magnitudes = kernels.recorder.cache[state_pages(0)] & 0x7FFFFFFF
        assert platform.machine() != "x86_64" or not ((magnitudes > 0) & (magnitudes < 2**23)).any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0
