"""Each caller's share of the engine: who goes next, and who makes room."""

from collections import OrderedDict

from heddle.core.plan import pages_for
from heddle.scheduler.messages import Task
from heddle.scheduler.sequence import Run, Sequence

FADING = 0.998  # of the tokens served, in each step, so that no caller saves up a claim to the whole engine
AHEAD = 1 / (1 - FADING)  # tokens that a running sequence counts for in advance, or the shares would swing


class Share:
    def __init__(self, served: float) -> None:
        self.served, self.weight = served, 1.0  # recent tokens, divided by the weight
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Run] = {}  # oldest first

    def rank(self) -> tuple[bool, float]:
        """Callers that have no place come first, and otherwise the least served."""
        return bool(self.running), self.served + AHEAD * len(self.running) / self.weight

    @property
    def next(self) -> Sequence:
        return next(iter(self.waiting.values()))

    @property
    def youngest(self) -> Run:
        return next(reversed(self.running.values()))


class Shares:
    """Of the callers that have work. The others are forgotten."""

    def __init__(self, pages: int, slots: int) -> None:
        self._pages, self._slots = pages, slots
        self._shares: dict[str, Share] = {}

    def of(self, task: Task) -> Share:
        if task.caller not in self._shares:
            self._shares[task.caller] = Share(min((share.served for share in self._shares.values()), default=0))
        return self._shares[task.caller]

    def forget_if_idle(self, task: Task) -> None:
        if not (share := self._shares[task.caller]).waiting and not share.running:
            del self._shares[task.caller]

    def begin_step(self) -> list[Share]:
        """In the order of their ranks."""
        for share in self._shares.values():
            share.served *= FADING
        return sorted(self._shares.values(), key=Share.rank)

    def first_to_yield(self) -> Run:
        """When the cache is full. A caller keeps its last place while another has several."""
        holders = [share for share in self._shares.values() if share.running]
        holders = [share for share in holders if len(share.running) > 1] or holders
        return (max(holders, key=self._load) if holders[1:] else holders[0]).youngest

    def yielding_to(self, taker: Share) -> Run | None:
        """The run that should give way to a caller's next sequence, which could then not take its place back."""
        others = [share for share in self._shares.values() if share.running and share is not taker]
        if several := [share for share in others if len(share.running) > 1]:
            giver = max(several, key=self._load)
            if taker.running and self._load(giver, giver.youngest.sequence, -1) < self._load(taker, taker.next, 1):
                return None
            return giver.youngest
        if taker.running:
            return None
        # There is not even one place for each caller, so they take turns.
        done = [share for share in others if share.served > taker.served and share.youngest.has_had_its_turn]
        return max(done, key=lambda share: share.served).youngest if done else None

    def _load(self, share: Share, sequence: Sequence | None = None, change: int = 0) -> float:
        """The larger of its parts of the slots and of the cache, for its weight, with a sequence more or less."""
        tokens = sum(len(run.sequence.tokens) for run in share.running.values())
        pages = pages_for(tokens + change * len(sequence.tokens) if sequence else tokens)
        return max((len(share.running) + change) / self._slots, pages / self._pages) / share.weight
