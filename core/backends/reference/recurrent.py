"""The recurrent layers in plain PyTorch, one position at a time."""

from abc import ABC, abstractmethod

import torch
from torch.nn import functional

from heddle.core.backends.base import MAX_KEPT_INPUTS, RecurrentWeights, Span
from heddle.core.backends.reference.cache import PagedCache
from heddle.core.models.config import LinearAttentionConfig, RecurrentConfig, ShortConvConfig
from heddle.core.plan import SNAPSHOT, STATE

L2_NORM_EPS = 1e-6  # of Gated DeltaNet's queries and keys


class Recurrence(ABC):
    """The reference back end's `RecurrentLayer`. A state is [piece, value]."""

    def __init__(self, config: RecurrentConfig, layer: int, cache: PagedCache) -> None:
        self._state_shape = config.state_pieces, config.piece_values
        self._layer = layer
        self._cache = cache
        self._kept: dict[tuple[int, int], torch.Tensor] = {}  # inputs, by their slot and their place in its ring

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        spans = self._cache.batch.spans
        return torch.cat(list(map(self._run_span, spans, inputs.split([span.length for span in spans]))))

    @abstractmethod
    def _step(self, state: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The next state, and the output."""

    def _run_span(self, span: Span, inputs: torch.Tensor) -> torch.Tensor:
        begin, end, snapshot = self._cache.batch.state_update(span)
        state = torch.stack(self._pieces(span.slot, STATE)) if begin else inputs.new_zeros(self._state_shape)
        kept = [self._kept[span.slot, position % MAX_KEPT_INPUTS] for position in range(begin, span.start)]
        outputs = []
        for position, row in enumerate([*kept, *inputs], begin):
            state, output = self._step(state, row)
            outputs.append(output)
            if position >= end:
                self._kept[span.slot, position % MAX_KEPT_INPUTS] = row
            for table, saved_at in (STATE, end), (SNAPSHOT, snapshot):
                if position + 1 == saved_at:
                    for piece, values in zip(self._pieces(span.slot, table), state, strict=True):
                        piece.copy_(values)
        return torch.stack(outputs[len(kept) :])

    def _pieces(self, slot: int, table: int) -> list[torch.Tensor]:
        return self._cache.state(self._layer, self._state_shape[0], slot, table)


class ShortConv(Recurrence):
    def __init__(self, config: ShortConvConfig, layer: int, cache: PagedCache, weights: RecurrentWeights) -> None:
        super().__init__(config, layer, cache)
        self._weights = weights

    def _step(self, state: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        b, c, x = row.chunk(3)
        history, convolved = _convolve(state[0], b * x, self._weights.conv, self._weights.conv_bias)
        return history[None], c * convolved


class LinearAttention(Recurrence):
    """A row is `qkvz` and then `steps`. Each value head convolves its own copy of its query and its key."""

    def __init__(
        self, config: LinearAttentionConfig, layer: int, cache: PagedCache, weights: RecurrentWeights, eps: float
    ) -> None:
        super().__init__(config, layer, cache)
        self._config = config
        self._weights = weights
        self._eps = eps
        key_width = config.key_heads * config.key_dim
        keys = torch.arange(key_width).view(config.key_heads, -1)
        keys = keys.repeat_interleave(config.value_heads // config.key_heads, 0)
        values = torch.arange(config.value_heads * config.value_dim).view(config.value_heads, -1)
        self._channels = torch.cat([keys, key_width + keys, 2 * key_width + values], 1).flatten()  # head by head
        self._conv = weights.conv[self._channels]
        self._conv_bias = None if weights.conv_bias is None else weights.conv_bias[self._channels]

    def _step(self, state: torch.Tensor, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        config = self._config
        weights = self._weights
        heads = config.value_heads
        assert weights.step_bias is not None
        assert weights.decay_rate is not None
        matrix, history = state.tensor_split([config.key_dim * config.value_dim], 1)
        history, qkv = _convolve(history.flatten(), row[self._channels], self._conv, self._conv_bias)
        query, key, value = functional.silu(qkv).view(heads, -1).tensor_split([config.key_dim, 2 * config.key_dim], 1)
        gate, step, beta = row[len(weights.conv) :].tensor_split([value.numel(), value.numel() + heads])
        step = functional.softplus(step + weights.step_bias).clamp(*config.step_limits)
        matrix = matrix.view(heads, config.key_dim, -1) * torch.exp(step * weights.decay_rate)[:, None, None]
        if config.rule == "gated_delta":
            query = _l2_norm(query) * config.key_dim**-0.5
            key = _l2_norm(key)
            update = (value - (key[:, None] @ matrix)[:, 0]) * beta.sigmoid()[:, None]
        else:
            update = value * step[:, None]
        matrix = matrix + key[:, :, None] * update[:, None]
        output = self._gated_norm((query[:, None] @ matrix)[:, 0], value, functional.silu(gate))
        return torch.cat([matrix.flatten(1), history.view(heads, -1)], 1), output

    def _gated_norm(self, output: torch.Tensor, value: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        """Gated DeltaNet norms each head and then gates it. Mamba2 gates first, and norms each group of heads."""
        weights = self._weights
        assert weights.norm is not None
        if weights.skip is None:
            return functional.rms_norm(output, output.shape[1:], eps=self._eps).flatten() * weights.norm * gate
        groups = ((output + weights.skip[:, None] * value).flatten() * gate).view(self._config.key_heads, -1)
        return functional.rms_norm(groups, groups.shape[1:], eps=self._eps).flatten() * weights.norm


def _convolve(
    history: torch.Tensor, x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """One position of a causal convolution in each channel: the next history, and the output."""
    window = torch.cat([history.view(len(x), -1), x[:, None]], 1)
    return window[:, 1:].flatten(), (window * taps).sum(1) + (0 if bias is None else bias)


def _l2_norm(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().sum(1, keepdim=True) + L2_NORM_EPS)
