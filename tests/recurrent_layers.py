"""Recurrent layers with no matmul around them: their shapes, weights and inputs, and the reference's outputs."""

import itertools

import pytest
import torch

from heddle.core.backends.base import Batch, Capacity, RecurrentWeights, Span
from heddle.core.backends.reference.ops import ReferenceOps
from heddle.core.cache_layout import cache_groups
from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.config import LayerConfig, LinearAttentionConfig, ModelConfig, ShortConvConfig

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


def state_pages(number):
    """The slots' states come first, and then the snapshots."""
    return [number + page * CAPACITY.pages // STATE_PAGES for page in reversed(range(STATE_PAGES))]
