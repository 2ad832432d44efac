"""One sequence's guesses in one step, and how likely such guesses are."""

from heddle.core.sampling.sampler import SampleRequest
from heddle.core.slot import Slot


class AcceptanceRate:
    """Of a guess being right, when those before it were. Old results fade."""

    def __init__(self, chance: float, weight: float = 4) -> None:
        self.chance, self._weight = chance, weight

    def learn(self, right: int, wrong: int) -> None:
        total = self._weight + right + wrong
        self.chance, self._weight = (self.chance * self._weight + right) / total, min(total, 48)


class Proposal:
    """One sequence's in one step. There is a draw for each, and one for the token after the last."""

    def __init__(self, slot: Slot, room: int, odds: list[AcceptanceRate]) -> None:
        self.slot, self.room, self.odds = slot, room, odds
        self.start = len(slot.tokens)  # the first one's position
        self.tokens: list[int] = []
        self._sampler = slot.sampler
        self.draws: list[SampleRequest] = [self._sampler.draw()]

    def add(self, token: int) -> None:
        if self.room and self.draws[-1].allows(token):
            self._sampler = self._sampler.after(token)
            self.tokens.append(token)
            self.draws.append(self._sampler.draw())
            self.room -= 1
        else:
            self.room = 0
