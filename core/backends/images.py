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
    shifts = [_rotary_position(batch, span.slot, span.start) - first for first, span in _spans(batch)]
    text = np.arange(len(batch.tokens)) + np.repeat(np.array(shifts, np.int64), [span.length for span in batch.spans])
    positions = np.repeat(text[:, None], 3, 1)
    for first, span, image in _images_within(batch):
        if image.grid_width:
            own = positions[first : first + span.length]
            rows = _overlap(image, span)
            indices = np.arange(rows.start, rows.stop) + span.start - image.start
            own[rows] = _rotary_position(batch, span.slot, image.start)
            own[rows, 1:] += np.stack(np.divmod(indices, image.grid_width), 1)
            own[rows.stop :] -= _positions_saved(image)
    return positions


def two_way_ends(batch: Batch) -> np.ndarray:
    """For each row of an image, the position at which its span ends. The others have 0."""
    ends = np.zeros(len(batch.tokens), np.int64)
    for first, span, image in _images_within(batch):
        # Only a draft model, which has no images' rows, may stop within a span.
        ends[first:][_overlap(image, span)] = min(image.end, span.start + span.length)
    return ends


def _rotary_position(batch: Batch, slot: int, position: int) -> int:
    """Of text at this position of the slot's sequence."""
    images = batch.image_spans.get(slot)
    return position - sum(_positions_saved(each) for each in images if each.end <= position) if images else position


def _positions_saved(image: ImageSpan) -> int:
    return image.length - max(image.grid_width, image.length // image.grid_width) if image.grid_width else 0


def _spans(batch: Batch) -> Iterator[tuple[int, Span]]:
    """Each with its first row."""
    first = 0
    for span in batch.spans:
        yield first, span
        first += span.length


def _images_within(batch: Batch) -> Iterator[tuple[int, Span, ImageSpan]]:
    """Those that have rows in the batch, each after its span's first row and its span."""
    for first, span in _spans(batch) if batch.image_spans else ():
        for image in batch.image_spans.get(span.slot, ()):
            if image.start < span.start + span.length and image.end > span.start:
                yield first, span, image


def _overlap(image: ImageSpan, span: Span) -> slice:
    """Among the span's rows."""
    low, high = (min(max(position - span.start, 0), span.length) for position in (image.start, image.end))
    return slice(low, high)
