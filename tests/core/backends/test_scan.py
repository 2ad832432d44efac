"""The CPU's recurrent kernels alone, with no matmul around them, against the reference back end's."""

import functools
import platform
import random

import numpy as np
import pytest
import torch
from recurrent_layers import (
    CAPACITY,
    GROUP,
    LAYERS,
    LENGTH,
    MIXERS,
    SLOTS,
    each_mixer,
    expected_outputs,
    input_widths,
    model_of,
    random_inputs,
    run_layers,
    state_pages,
)

from heddle.core.backends.base import MAX_KEPT_INPUTS, Batch, Span, StateUpdate
from heddle.core.backends.cpu.recorder import Recorder
from heddle.core.backends.cpu.thread_pool import ThreadPool
from heddle.core.plan import SNAPSHOT, STATE, TableUpdate

pool_of = functools.cache(ThreadPool)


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
