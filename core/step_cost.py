"""How long a step takes, learnt from the steps before it."""

import math
from collections.abc import Iterable
from operator import mul

from heddle.core.backends.base import Span

# Variances of logarithms: of one step's time, of a term at first, and of the terms' drift, together and apart.
NOISE, DOUBT, COMMON_DRIFT, OWN_DRIFT = 0.15**2, 1.0, 0.02**2, 0.005**2
LARGEST_ERROR = 0.4  # so that a step whose core was taken away teaches little


def reading(spans: Iterable[Span]) -> int:
    """The work of attention. To fetch a position costs about as much as three rows spend on it."""
    return sum((3 + span.length) * span.start for span in spans)


def _first_doubts() -> list[list[float]]:
    return [[DOUBT * (i == j) for j in range(3)] for i in range(3)]


class StepCost:
    """Fetching the weights overlaps with the rows' arithmetic, and attention comes on top."""

    def __init__(self) -> None:
        self._terms = [0.0, 0.0, 0.0]  # seconds for the weights, for a row, and for a unit of reading
        self._doubts = _first_doubts()

    @property
    def known(self) -> bool:
        return bool(self._terms[0])

    def seconds(self, rows: int, reading: float) -> float:
        weights, row, read = self._terms
        return math.hypot(weights, row * rows) + read * reading

    def learn(self, rows: int, reading: float, seconds: float) -> None:
        """A Kalman filter on the terms' logarithms. In plain lists, since NumPy would take longer to wake."""
        if not self.known:
            self._terms = [1.0, 1 / 12, 1 / 40_000]
            self._terms = [term * seconds / self.seconds(rows, reading) for term in self._terms]
        if seconds < (expected := self.seconds(rows, reading)) / 2:  # no step is quick by accident, so start afresh
            self._doubts = _first_doubts()
        weights, row, read = self._terms
        overlapped = math.hypot(weights, row * rows)
        shares = [part / expected for part in (weights**2 / overlapped, (row * rows) ** 2 / overlapped, read * reading)]
        blames = [sum(map(mul, doubts, shares)) for doubts in self._doubts]
        spread = sum(map(mul, shares, blames)) + NOISE
        error = min(LARGEST_ERROR, math.log(seconds / expected))
        for i, doubts in enumerate(self._doubts):
            self._terms[i] *= math.exp(blames[i] / spread * error)
            doubts[i] += OWN_DRIFT * (doubts[i] < DOUBT)
            for j in range(3):
                doubts[j] += COMMON_DRIFT - blames[i] * blames[j] / spread
