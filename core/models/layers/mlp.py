"""Dense MLPs. The activation is fused into the first matrix product."""

from heddle.core.backends.base import Rows
from heddle.core.models.layers.context import LoadContext
from heddle.core.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from heddle.core.weights.source import Axis


class GatedMLP:
    """down(activation(gate(x)) * up(x)), as in Llama."""

    def __init__(self, context: LoadContext, name: str) -> None:
        config = context.config
        outputs: dict[str, Axis] = {f"{name}.gate_proj": context.mlp_axis, f"{name}.up_proj": context.mlp_axis}
        self.gate_up_proj = ColumnParallelLinear(context, outputs, config.mlp_bias, config.activation)
        self.down_proj = RowParallelLinear(context, f"{name}.down_proj", context.mlp_axis, config.mlp_bias)

    def __call__(self, x: Rows) -> Rows:
        return self.down_proj(self.gate_up_proj(x))


class MLP:
    """down(activation(up(x))), as in BERT."""

    def __init__(self, context: LoadContext, up: str, down: str) -> None:
        activation = context.config.activation
        self.up_proj = ColumnParallelLinear(context, {up: context.mlp_axis}, has_bias=True, activation=activation)
        self.down_proj = RowParallelLinear(context, down, context.mlp_axis, has_bias=True)

    def __call__(self, x: Rows) -> Rows:
        return self.down_proj(self.up_proj(x))
