"""The GPU's recurrent kernels alone, against the reference back end's."""

import pytest
import torch
from recurrent_layers import (
    CAPACITY,
    LAYERS,
    MIXERS,
    SLOTS,
    STATE_PAGES,
    expected_outputs,
    input_widths,
    model_of,
    random_inputs,
    random_weights,
    state_pages,
)

from heddle.core.backends.base import Batch, Span, StateUpdate
from heddle.core.backends.cuda import recurrent
from heddle.core.backends.cuda.gpu import Gpu
from heddle.core.backends.cuda.kv_cache import layout_of
from heddle.core.models.config import ShortConvConfig
from heddle.core.plan import SNAPSHOT, STATE
from support import TRITON_DEVICE

pytestmark = pytest.mark.triton

LENGTH = 10 if TRITON_DEVICE == "cpu" else 200
PADDING = 2


class Kernels:
    """The last layer. Every page holds NaNs until it is written, and so do the rows of padding."""

    def __init__(self, mixer):
        gpu = Gpu(torch.device(TRITON_DEVICE))
        gpu.dtype = torch.float32
        config = model_of(mixer)
        layout = layout_of(config, 0, 1, gpu.dtype)
        tables = torch.zeros(3, SLOTS, STATE_PAGES, dtype=torch.int32)
        tables[STATE] = torch.tensor([state_pages(slot) for slot in range(SLOTS)])
        tables[SNAPSHOT] = torch.tensor([state_pages(SLOTS + slot) for slot in range(SLOTS)])
        self.pool = torch.full((CAPACITY.pages, layout.size), torch.nan, device=gpu.device)
        self.ops = recurrent.RecurrentOps(gpu, config, CAPACITY, layout, tables.to(gpu.device))
        self.ops.use_cache(self.pool)
        self.layer = self.ops.load(mixer, LAYERS - 1, random_weights(mixer, LAYERS - 1))
        self.operation = self.ops.short_conv if isinstance(mixer, ShortConvConfig) else self.ops.linear_attention
        self.widths = input_widths(mixer)

    def run(self, *spans, snapshot=0):
        """The last span's outputs, for spans of (slot, start, inputs). It may leave a snapshot."""
        slot, start, last = spans[-1]
        states = {slot: StateUpdate(start, start + len(last), snapshot)}
        self.ops.prepare(Batch(spans=[Span(slot, start, len(rows)) for slot, start, rows in spans], states=states))
        inputs = torch.cat([*(rows[:, -1] for _, _, rows in spans), torch.full((PADDING, sum(self.widths)), torch.nan)])
        outputs = self.operation(
            *(part.contiguous().to(TRITON_DEVICE) for part in inputs.split(self.widths, 1)), self.layer
        )
        return outputs[-len(last) - PADDING : -PADDING].cpu()

    def restore(self, slot, from_slot):
        self.pool[state_pages(slot)] = self.pool[state_pages(SLOTS + from_slot)]


@pytest.mark.parametrize("name", MIXERS)
def test_the_kernels_match_the_reference_and_neither_chunks_nor_neighbours_nor_snapshots_change_a_bit(
    name, monkeypatch
):
    monkeypatch.setattr(recurrent, "STATE_TILE", 1024)  # so that several programs share a head
    monkeypatch.setattr(recurrent, "PROGRAMS_PER_SM", 1)  # and each takes several tasks
    mixer = MIXERS[name]
    kernels = Kernels(mixer)
    inputs = random_inputs(mixer, LENGTH, seed=0)
    whole = kernels.run((0, 0, inputs), snapshot=LENGTH - 1)
    torch.testing.assert_close(whole, expected_outputs(mixer, inputs)[:, -1], rtol=2e-4, atol=2e-4)

    neighbour = 2, 0, torch.full_like(inputs[:1], torch.nan)
    assert torch.equal(whole[:1], kernels.run(neighbour, (1, 0, inputs[:1])))
    assert torch.equal(whole[1:3], kernels.run((1, 1, inputs[1:3])))
    # This snapshot needs inputs from before its span, which the span's own end then overwrites.
    assert torch.equal(whole[3:7], kernels.run((1, 3, inputs[3:7]), snapshot=4))
    kernels.restore(2, from_slot=1)
    assert torch.equal(whole[4:5], kernels.run((2, 4, inputs[4:5])))
    kernels.restore(2, from_slot=0)
    assert torch.equal(whole[-1:], kernels.run((2, LENGTH - 1, inputs[-1:])))


@pytest.mark.parametrize("name", ["delta", "short conv"])
def test_a_step_of_padding_alone_writes_no_page(name):
    kernels = Kernels(MIXERS[name])
    kernels.ops.prepare(Batch())
    kernels.operation(*(torch.ones(1, width, device=TRITON_DEVICE) for width in kernels.widths), kernels.layer)
    assert kernels.pool.isnan().all()
