"""What the runner remembers of a sequence."""

from heddle.core.plan import PAGE, Seat
from heddle.core.sampling.sampler import Sampler


class Slot:
    def __init__(self, index: int, seat: Seat) -> None:
        self.index, self.adapter = index, seat.adapter
        self.tokens, self.computed, self.scored = list(seat.tokens), seat.computed, seat.scored
        self.pages: list[int] = []
        self.sampler = Sampler(seat.sampling, seat.tokens, seat.prompt_length)

    @property
    def room(self) -> int:
        """Positions in its pages that have yet to be computed."""
        return len(self.pages) * PAGE - self.computed
