"""What a model takes its weights from: a checkpoint, quantized if that was asked for, and any adapters."""

from collections.abc import Sequence
from typing import Protocol

import torch
from msgspec import Struct

from heddle.core.config import Quantize
from heddle.core.weights.grouped import Weight, quantized, widened


class Cut(Struct, frozen=True):
    """An axis of `count` pieces, each `width` wide, of which a rank takes some."""

    count: int
    taken: range
    width: int = 1


Axis = int | Cut


def extent_of(axes: tuple[Axis, ...]) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """A tensor's whole shape, and the part that is taken."""
    cuts = [axis if isinstance(axis, Cut) else Cut(axis, range(axis)) for axis in axes]
    part = tuple(slice(cut.taken.start * cut.width, cut.taken.stop * cut.width) for cut in cuts)
    return tuple(cut.count * cut.width for cut in cuts), part


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *axes: Axis) -> Weight:
        """A rank's part of a tensor. Each may be taken once."""

    def finish(self) -> None:
        """All that the model needs has been taken."""


class LowRank(Protocol):
    def take(self, module: str, outputs: Axis, inputs: Axis) -> tuple[torch.Tensor, torch.Tensor]:
        """A [rank, inputs] and B [outputs, rank], whose product is the module's change. The rank may be 0."""

    def finish(self) -> None: ...


class Weights:
    def __init__(self, source: Source, quantize: Quantize | None = None, adapters: Sequence[LowRank] = ()) -> None:
        self.source, self.adapters, self._bits = source, adapters, {"int8": 8, "int4": 4}.get(quantize or "")
        self.quantize = quantize  # the other kinds are the back end's own business

    def exact(self, name: str, *axes: Axis) -> torch.Tensor:
        return widened(self.source.take(name, *axes))

    def matrix(self, module: str, outputs: Axis, inputs: Axis, least_bits: int = 4) -> Weight:
        weight = self.source.take(f"{module}.weight", outputs, inputs)
        return quantized(weight, max(self._bits, least_bits)) if self._bits else weight

    def changes(self, outputs: dict[str, Axis], inputs: Axis) -> tuple[list[Weight], list[Weight]] | None:
        """For modules that are stacked as one matrix: each adapter's A and B, padded to one rank."""
        pairs = []
        for adapter in self.adapters:
            firsts, seconds = zip(*(adapter.take(name, axis, inputs) for name, axis in outputs.items()), strict=True)
            pairs.append((torch.cat(firsts), torch.block_diag(*seconds)))
        if not (rank := max((len(first) for first, _ in pairs), default=0)):
            return None
        pad = torch.nn.functional.pad
        return [pad(a, (0, 0, 0, rank - len(a))) for a, _ in pairs], [pad(b, (0, rank - len(a))) for a, b in pairs]

    def finish(self) -> None:
        self.source.finish()
        for adapter in self.adapters:
            adapter.finish()
