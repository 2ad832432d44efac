"""A vision tower's matmuls and attention, cut into pieces between which an encoding can pause.

The pieces are the same wherever it pauses, so no bit of an image's rows depends on what else the worker is doing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch.nn import functional
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from heddle.core.backends.base import Matrix
from heddle.core.backends.transformers.products import SharedProducts

PIECE_ROWS = 1024  # of a matmul
ATTENTION = "heddle_tower"  # its name among transformers' implementations

_in_use: ContextVar["TowerKernels"] = ContextVar("kernels")


class TowerKernels(SharedProducts):
    piece_scores = 2**24  # of attention
    _pause: Callable[[], None]

    def begin(self, pause: Callable[[], None]) -> None:
        """Serve the pass that this greenlet is about to run, and call `pause` after each piece."""
        _in_use.set(self)
        self._pause = pause

    def pause(self) -> None:
        self._pause()

    def multiply(self, x: torch.Tensor, matrix: Matrix, choices: torch.Tensor | None = None) -> torch.Tensor:
        return self.in_pieces(lambda rows: self.kernels.multiply(rows, matrix, None).to(x.dtype), x)

    def in_pieces(self, function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """For a function that treats each row by itself."""
        pieces = []
        for rows in x.split(PIECE_ROWS):
            pieces.append(function(rows))
            self.pause()
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        """The heads are [image, head, row, dim], and the result is [image, row, head, dim]."""
        images, heads, rows, _ = query.shape
        out = query.new_empty(images, rows, heads, value.shape[-1])
        step = max(1, self.piece_scores // (images * heads * rows))
        for piece in (slice(first, first + step) for first in range(0, rows, step)):
            own_mask = None if mask is None else mask.expand(-1, -1, rows, -1)[:, :, piece]
            out[:, piece] = functional.scaled_dot_product_attention(
                query[:, :, piece], key, value, own_mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
            self.pause()
        return out


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return _in_use.get().attend(query, key, value, attention_mask, scale), None


transformers.AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
