"""A mixture of experts (MoE): a router picks each token's top-k experts, each of which is a gated MLP."""

from heddle.core.backends.base import Matrix, MatrixStacks, Rows
from heddle.core.models.layers.context import LoadContext
from heddle.core.weights.source import Axis


class MoE:
    """Every rank holds the whole router and a slice of every expert, so one all-reduce ends the layer."""

    def __init__(self, context: LoadContext, name: str) -> None:
        config = context.config
        assert config.experts
        experts = [f"{name}.experts.{index}" for index in range(config.experts.count)]
        self._ops = context.ops
        self._experts = MatrixStacks(_load_gate_up(context, experts), _load_down(context, experts))
        self._router = context.ops.matrix([context.weights.exact(f"{name}.gate.weight", len(experts), config.hidden)])

    def __call__(self, x: Rows) -> Rows:
        router_logits = self._ops.linear(x, self._router)
        return self._ops.all_reduce(self._ops.experts(x, router_logits, self._experts))


def _load_gate_up(context: LoadContext, experts: list[str]) -> Matrix:
    parts = []
    for expert in experts:
        outputs: dict[str, Axis] = {f"{expert}.{name}": context.expert_axis for name in ("gate_proj", "up_proj")}
        parts += context.weights.matrix(outputs, context.config.hidden)
    return context.ops.matrix(parts, None, context.config.activation, len(experts))


def _load_down(context: LoadContext, experts: list[str]) -> Matrix:
    parts = []
    for expert in experts:
        parts += context.weights.matrix({f"{expert}.down_proj": context.config.hidden}, context.expert_axis)
    return context.ops.matrix(parts, count=len(experts))
