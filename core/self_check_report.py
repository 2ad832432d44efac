"""What an examination of a back end finds, as plain data that crosses from the engine to the front."""

from msgspec import Struct

# Rounding to bfloat16 moves the logits by a few hundredths of their spread, and a wrong kernel by most of it.
ERROR_LIMIT = 0.1


class Comparison(Struct, frozen=True):
    layers: int  # the first so many, if the reference has no room for all
    error: float  # the logits' distance from the reference's, over their spread
    kl: float
    invariant: bool  # the logits have the same bits in any batch

    @property
    def matches(self) -> bool:
        return self.error <= ERROR_LIMIT


class StepTime(Struct, frozen=True):
    sequences: int
    tokens: int
    seconds: float


class SelfCheckReport(Struct, frozen=True):
    comparison: Comparison
    steps: list[StepTime]  # the first is one sequence's
    step_bytes: int  # of weights, that a step reads on all ranks
    bandwidth: float  # bytes a second, of all ranks at once
