"""What the runner remembers of a sequence from one step to the next."""

from heddle.core.plan import PAGE_SIZE, NewSequence
from heddle.core.sampling.sampler import Sampler


class Slot:
    def __init__(self, index: int, sequence: NewSequence) -> None:
        self.index = index
        self.adapter = sequence.adapter
        self.tokens = list(sequence.tokens)
        self.computed = sequence.computed  # positions that the KV cache holds once the launched steps have run
        self.logprobs_from = sequence.logprobs_from
        self.block_table: list[int] = []
        self.sampler = Sampler(sequence.sampling, sequence.tokens, sequence.prompt_length)

    @property
    def free_positions(self) -> int:
        """Positions in its pages that have yet to be computed."""
        return len(self.block_table) * PAGE_SIZE - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1
