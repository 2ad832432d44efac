"""What the runner remembers of a sequence."""

from heddle.core.plan import PAGE_SIZE, NewSequence
from heddle.core.sampling.sampler import Sampler


class Slot:
    def __init__(self, index: int, new_sequence: NewSequence) -> None:
        self.index, self.adapter = index, new_sequence.adapter
        self.tokens, self.computed, self.logprobs_from = (
            list(new_sequence.tokens),
            new_sequence.computed,
            new_sequence.logprobs_from,
        )
        self.pages: list[int] = []
        self.sampler = Sampler(new_sequence.sampling, new_sequence.tokens, new_sequence.prompt_length)

    @property
    def room(self) -> int:
        """Positions in its pages that have yet to be computed."""
        return len(self.pages) * PAGE_SIZE - self.computed
