"""Holds a prefill back until its next image has been encoded, and says which images to encode."""

from collections import Counter

from heddle.core.plan import ImageDemand, ImageSource
from heddle.scheduler.budget import PrefillBudget
from heddle.scheduler.sequence import Sequence

ENCODINGS_PER_CALLER = 2  # one is decoded while the tower has the other


class ImageGate:
    def __init__(self, source: ImageSource) -> None:
        self.source = source
        self.begin_step()

    def begin_step(self) -> None:
        self.demand = ImageDemand()
        self._missing_counts = Counter[str]()

    def chunk_end(self, sequence: Sequence, start: int, end: int, budget: PrefillBudget) -> int:
        """Where a chunk that would run from `start` to `end` has to end. At `start`, the sequence has to wait."""
        for image in sequence.images_from(start):
            if self.source.has(image):
                self.demand.held.add(image.digest)
                continue
            caller = sequence.task.caller
            if image.digest not in self.demand.missing and self._missing_counts[caller] < ENCODINGS_PER_CALLER:
                self.demand.missing[image.digest] = image
                self._missing_counts[caller] += 1
            end = max(start, min(end, image.start))
            break
        span = sequence.two_way_span_around(end)
        if not span:
            return end
        # A step goes beyond its time for one such span, but never beyond its rows.
        is_next = span.start == start and budget.available(start) > 0
        return span.end if is_next and span.length - 1 <= budget.rows_left else span.start
