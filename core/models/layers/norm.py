"""RMS norm and layer norm. Calling either with `add` fuses the residual sum: it is first added to `x`, in place."""

import torch

from heddle.core.backends.base import NormWeight, Rows
from heddle.core.models.layers.context import LoadContext


class RMSNorm:
    def __init__(self, context: LoadContext, module: str) -> None:
        self._ops = context.ops
        self._weight = context.ops.norm_weight(_rms_weight(context, module, context.config.hidden))

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        return self._ops.norm(x, self._weight, add=add)


class LayerNorm:
    def __init__(self, context: LoadContext, module: str) -> None:
        weight = context.weights.exact(f"{module}.weight", context.config.hidden)
        bias = context.weights.exact(f"{module}.bias", context.config.hidden)
        self._ops = context.ops
        self._weight = context.ops.norm_weight(weight, bias)

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        return self._ops.norm(x, self._weight, add=add)


def load_qk_norm(context: LoadContext, q_norm: str, k_norm: str) -> NormWeight:
    """The weights of the query heads' RMS norm and then the key heads', which the RoPE kernel applies."""
    weights = [_rms_weight(context, module, context.config.head_dim) for module in (q_norm, k_norm)]
    return context.ops.norm_weight(torch.cat(weights))


def _rms_weight(context: LoadContext, module: str, width: int) -> torch.Tensor:
    return context.weights.exact(f"{module}.weight", width).float() + context.config.norm_weight_offset
