"""The token budget of chunked prefill: how many prompt tokens one step may compute."""

import bisect

from heddle.core.step_cost import StepCost

STEP_SECONDS = 0.1  # the aim while someone streams. A step may take three times that when the cores have other work
MIN_PREFILL_TOKENS = 32  # a step may always have these: with fewer, a large model would mostly be fetching weights


class PrefillBudget:
    """The positions that one step hands out, beyond the one that each running sequence gets."""

    def __init__(self, tokens: int) -> None:
        self.rows_left = tokens

    def available(self, position: int = 0) -> int:
        """For a prompt that has been computed up to `position`."""
        return self.rows_left

    def spend(self, tokens: int, position: int) -> None:
        self.rows_left -= tokens


class TimedPrefillBudget(PrefillBudget):
    """For a step that streams are waiting for. Fewer tokens fit deep in a prompt, where attention takes longer."""

    def __init__(self, tokens: int, cost: StepCost, running_positions: list[int]) -> None:
        """`running_positions` says how far each running sequence has been computed."""
        super().__init__(tokens)
        self._cost = cost
        self._guaranteed = MIN_PREFILL_TOKENS
        self._rows = len(running_positions)
        self._attention = cost.attention(sum(running_positions), 1)

    def available(self, position: int = 0) -> int:
        def is_too_slow(tokens: int) -> bool:
            attention = self._attention + self._cost.attention(position, tokens)
            return not self._cost.fits(self._rows + tokens, attention, STEP_SECONDS)

        if not is_too_slow(self.rows_left):
            return self.rows_left
        fitting = bisect.bisect_left(range(1, self.rows_left), True, key=is_too_slow)
        return min(self.rows_left, max(fitting, self._guaranteed))

    def spend(self, tokens: int, position: int) -> None:
        super().spend(tokens, position)
        self._guaranteed -= tokens
        self._rows += tokens
        self._attention += self._cost.attention(position, tokens)
