"""Dense MLPs. The activation is fused into the first matrix product."""

from heddle.core.backends.base import Rows
from heddle.core.models.config import MLPConfig
from heddle.core.models.layers.context import LoadContext
from heddle.core.models.layers.linear import ColumnParallelLinear, RowParallelLinear


class MLP:
    def __init__(
        self, context: LoadContext, name: str, config: MLPConfig, up: str = "up_proj", down: str = "down_proj"
    ) -> None:
        axis = context.sharded(config.width)
        modules = ("gate_proj", up) if config.gated else (up,)
        self.up_proj = ColumnParallelLinear(
            context, {f"{name}.{each}": axis for each in modules}, config.bias, config.activation
        )
        self.down_proj = RowParallelLinear(context, f"{name}.{down}", axis, config.bias)

    def __call__(self, x: Rows) -> Rows:
        return self.down_proj(self.up_proj(x))

    def partial(self, x: Rows) -> Rows:
        """This rank's term of the result."""
        return self.down_proj.partial(self.up_proj(x))
