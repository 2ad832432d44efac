"""RMS norm and layer norm. Calling either with `add` fuses the residual sum: it is first added to `x`, in place."""

import torch

from heddle.core.backends.base import Rows
from heddle.core.models.layers.context import LoadContext


class RMSNorm:
    def __init__(self, context: LoadContext, module: str, width: int | None = None, eps: float | None = None) -> None:
        self._ops = context.ops
        self._weight = context.ops.norm_weight(rms_weight(context, module, width or context.config.hidden))
        self._eps = eps or context.config.norm_eps

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        return self._ops.norm(x, self._weight, self._eps, add)


class LayerNorm:
    def __init__(self, context: LoadContext, module: str) -> None:
        weight = context.weights.exact(f"{module}.weight", context.config.hidden)
        bias = context.weights.exact(f"{module}.bias", context.config.hidden)
        self._ops = context.ops
        self._weight = context.ops.norm_weight(weight, bias)
        self._eps = context.config.norm_eps

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        return self._ops.norm(x, self._weight, self._eps, add)


def rms_weight(context: LoadContext, module: str, width: int) -> torch.Tensor:
    return context.weights.exact(f"{module}.weight", width).float() + context.config.norm_weight_offset
