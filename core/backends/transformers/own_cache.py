"""Runs a model that does not fit the paged KV cache: each sequence has a forward pass and a cache of its own."""

import bisect
import functools
import logging
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import torch
import transformers
from transformers.generation.utils import ALL_CACHE_NAMES

from heddle.core.backends.base import Batch, Span
from heddle.core.backends.transformers.calls import Forward
from heddle.core.backends.transformers.loading import Model
from heddle.core.backends.transformers.products import SharedProducts
from heddle.core.errors import one_line

log = logging.getLogger("heddle")


class Continues(IntEnum):
    """How many tokens at a time the model adds rightly to a cache. For more, it starts again from the first token."""

    NEVER = 0
    BY_TOKEN = 1
    BY_CHUNK = 2**31


class _Sequence:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.cached = 0  # of those tokens
        self.cache: dict[str, Any] = {}  # as the model's argument
        self.pages: list[int] = []


class OwnCacheModel:
    """The scheduler's pages hold nothing, and only count against the budget what the caches take."""

    def __init__(self, model: Model, products: SharedProducts, continues: Continues = Continues.BY_CHUNK) -> None:
        self.continues = continues
        self.failure_level = logging.DEBUG  # of the log. In a trial, a failure only rules out a way
        self._forward = Forward(model)
        self._products = products
        self._sequences: dict[int, _Sequence] = {}
        self._owners: dict[int, int] = {}  # each page's slot

    def allocate(self, pages: int) -> None:
        self._sequences.clear()
        self._owners.clear()

    def forward(self, batch: Batch, tokens: torch.Tensor) -> torch.Tensor:
        self._follow(batch)
        passes = []
        row = 0
        for span in batch.spans:
            rows = batch.logit_indices
            rows = rows[bisect.bisect_left(rows, row) : bisect.bisect_left(rows, row + span.length)]
            sequence = self._sequences[span.slot]
            sequence.tokens[span.start :] = batch.tokens[row : row + span.length]
            passes.append(functools.partial(self._guarded, sequence, [span.start + each - row for each in rows]))
            row += span.length
        return torch.cat(self._products.run(passes))

    def cache_bytes(self, tokens: list[int]) -> int:
        """Of a sequence with these tokens."""
        sequence = _Sequence()
        sequence.tokens = tokens
        self._advance(sequence, [len(tokens) - 1])
        storages = (tensor.untyped_storage() for tensor in _tensors_in(sequence.cache, set()))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def _follow(self, batch: Batch) -> None:
        """A sequence has ended when its slot or one of its pages goes to another."""
        for span in batch.spans:
            if span.start == 0:
                self._start(span)
        for slot, _, pages, _ in batch.pages:
            for page in pages:
                if (owner := self._owners.get(page, slot)) != slot:
                    self._drop(owner)
                self._owners[page] = slot
            self._sequences[slot].pages += pages

    def _start(self, span: Span) -> None:
        if span.slot in self._sequences:
            self._drop(span.slot)
        self._sequences[span.slot] = _Sequence()

    def _drop(self, slot: int) -> None:
        for page in self._sequences.pop(slot).pages:
            self._owners.pop(page, None)

    def _guarded(self, sequence: _Sequence, wanted: list[int]) -> torch.Tensor:
        """Logits that are not numbers end the sequence with an error, and no other."""
        try:
            return self._advance(sequence, wanted)
        except Exception as error:
            message = "transformers fails on a sequence of %d tokens: %s"
            log.log(self.failure_level, message, len(sequence.tokens), one_line(error)[:300])
            sequence.cached = 0
            return self._logits_of_nothing(len(wanted))

    def _advance(self, sequence: _Sequence, wanted: list[int]) -> torch.Tensor:
        """The logits at the `wanted` positions."""
        length = len(sequence.tokens)
        if self.continues != Continues.BY_CHUNK and not wanted:
            return self._logits_of_nothing(0)  # the prompt is computed whole, with its last chunk
        if not 0 < length - sequence.cached <= self.continues:
            sequence.cached = 0
        start = sequence.cached
        if not start:
            sequence.cache = self._empty_cache()
        tokens = torch.tensor(sequence.tokens[start:], device=self._products.kernels.device)
        positions = torch.arange(start, length, device=tokens.device) if start else None
        rows = [position - start for position in wanted or [length - 1]]
        output = self._forward(tokens, positions, rows, use_cache=bool(self.continues), **sequence.cache)
        if self.continues:
            sequence.cache |= {name: output[name] for name in ALL_CACHE_NAMES if output.get(name) is not None}
            sequence.cached = length
        return output.logits[: len(wanted)].float()

    def _empty_cache(self) -> dict[str, Any]:
        """As `generate` makes it. The other models make their own."""
        model = self._forward.model
        if not self.continues or "cache" not in self._forward.arguments or not model._supports_default_dynamic_cache():
            return {}
        return {"cache": transformers.DynamicCache(config=model.config.get_text_config(decoder=True))}

    def _logits_of_nothing(self, rows: int) -> torch.Tensor:
        return torch.full((rows, self._forward.vocab_size), torch.nan, device=self._products.kernels.device)


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, torch.nn.Module | transformers.PreTrainedConfig | type):
        seen.add(id(value))
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for each in value if isinstance(value, list | tuple) else fields.values():
            yield from _tensors_in(each, seen)
