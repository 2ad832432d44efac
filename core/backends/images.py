"""What images make of a batch's rows: their embeddings, their rotary positions, and how far they attend."""

from collections.abc import Iterator

import numpy as np

from heddle.core.backends.base import Batch, Span
from heddle.core.plan import ImageSpan


def image_rows(batch: Batch, hidden: int) -> np.ndarray:
    """[image row, 1 + DeepStack layer, hidden], for a batch that has some."""
    return np.frombuffer(batch.image_rows, np.float32).reshape(len(batch.image_indices), -1, hidden)


def rotary_positions(batch: Batch) -> np.ndarray:
    """M-RoPE's [row, axis], whose axes are time, height and width.

    Text has the same position on all three. An image's rows form a grid at one time, which takes as many positions as
    its longer side has rows.
    """
    positions = np.empty((len(batch.tokens), 3), np.int64)
    for first, span in _spans(batch):
        own = positions[first : first + span.length]
        own[:] = np.arange(span.start, span.start + span.length)[:, None]
        saved = 0
        for image in batch.image_spans.get(span.slot, ()):
            if image.grid_width:
                rows = _overlap(image, span)
                indices = np.arange(rows.start, rows.stop) + span.start - image.start
                own[rows] = image.start - saved
                own[rows, 1:] += np.stack(np.divmod(indices, image.grid_width), 1)
                saving = image.length - max(image.grid_width, image.length // image.grid_width)
                own[max(0, image.end - span.start) :] -= saving
                saved += saving
    return positions


def two_way_ends(batch: Batch) -> np.ndarray:
    """For each row of an image, the position at which its span ends. The others have 0."""
    ends = np.zeros(len(batch.tokens), np.int64)
    for first, span in _spans(batch):
        for image in batch.image_spans.get(span.slot, ()):
            # Only a draft model, which has no images' rows, may stop within a span.
            ends[first:][_overlap(image, span)] = min(image.end, span.start + span.length)
    return ends


def _spans(batch: Batch) -> Iterator[tuple[int, Span]]:
    """Each with its first row."""
    first = 0
    for span in batch.spans:
        yield first, span
        first += span.length


def _overlap(image: ImageSpan, span: Span) -> slice:
    """Among the span's rows."""
    low, high = (min(max(position - span.start, 0), span.length) for position in (image.start, image.end))
    return slice(low, high)
