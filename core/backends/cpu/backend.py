"""The CPU back end: runs the model once to record its tables, and replays them for each step."""

from collections.abc import Callable

import numpy as np
import torch

from heddle.core.backends.base import Batch, Capacity, Draft, Sampled
from heddle.core.backends.cpu.buffers import Count
from heddle.core.backends.cpu.call_table import Table
from heddle.core.backends.cpu.form import FORM
from heddle.core.backends.cpu.kv_cache import page_words
from heddle.core.backends.cpu.recorder import LOGIT_ROWS, Recorder, shared_memory
from heddle.core.backends.cpu.sampler import CpuSampler
from heddle.core.backends.cpu.thread_pool import Team
from heddle.core.config import DRAFT_BITS, cpu_bits
from heddle.core.distributed.group import ProcessGroup
from heddle.core.models.build import model_of
from heddle.core.models.config import ModelConfig
from heddle.core.models.decoder import Decoder
from heddle.core.models.encoder import Encoder
from heddle.core.sampling.sampler import SampleRequest
from heddle.core.weights.grouped import formats_text
from heddle.core.weights.source import Weights


class _Recording:
    """A model's two tables: its layers, and its output layer for some of the wanted rows."""

    def __init__(self, model: Decoder | Encoder, recorder: Recorder, tokenizer_size: int, team: Team) -> None:
        self.step, self.count, self.sources = recorder.step, Count(LOGIT_ROWS), np.zeros(LOGIT_ROWS, np.int64)
        self.body = recorder.table = Table()
        self._hidden = model.hidden()
        self.head = recorder.table = Table()
        self.logits = model.logits(recorder.gather(self._hidden, self.sources, self.count))
        if isinstance(model, Decoder):
            self.drawing = CpuSampler(self.logits, tokenizer_size, team)


class CpuBackend:
    step_tokens, logit_rows = 512, LOGIT_ROWS
    runs_ahead = False  # planning meanwhile would only take a core from the model
    profiles_memory = False
    draft: Draft | None = None

    @staticmethod
    def page_bytes(shape: ModelConfig) -> int:
        return 4 * page_words(shape)

    def __init__(
        self,
        shape: ModelConfig,
        weights: Weights,
        capacity: Capacity,
        tokenizer_size: int,
        threads: int,
        group: ProcessGroup,
    ) -> None:
        torch.set_num_threads(1)  # its idle threads would spin against the team's
        self._team, self._capacity, self._tokenizer_size, self._group = Team(threads), capacity, tokenizer_size, group
        self._shared, bits = shared_memory(shape, capacity, group), cpu_bits(shape, weights.quantize)
        self.recorder = Recorder(shape, capacity, self._team, group, bits, self._shared)
        self._model = model_of(shape, weights, self.recorder, group)
        self.arithmetic = (
            f"{FORM.name} kernels: {'int8' if bits == 8 else 'int16'} products with exact sums, bfloat16 cache, "
            f"float32 elsewhere{formats_text(self.recorder.packer.stored)}"
        )

    def draft_itself(self) -> None:
        """The draft is a coarse copy of the weights. It reads the model's own cache, and writes beyond what is used."""
        self.draft = "itself"

    def draft_with(self, shape: ModelConfig, weights: Weights) -> None:
        """The draft is another model. Its cache has a page for each of this one's."""
        self.draft = "model"
        self._draft_recorder = Recorder(shape, self._capacity, self._team, self._group, DRAFT_BITS, self._shared)
        self._draft_model = model_of(shape, weights, self._draft_recorder, self._group)
        self._draft_tokenizer_size = min(self._tokenizer_size, shape.vocab_size)

    def allocate_cache(self, pages: int) -> None:
        """The recorded calls hold the cache's address, so the model and then its draft are recorded here."""
        self.recorder.allocate_cache(pages)
        self._recordings = [_Recording(self._model, self.recorder, self._tokenizer_size, self._team)]
        if self.draft == "itself":
            self.recorder.product_bits = DRAFT_BITS
            self._recordings.append(_Recording(self._model, self.recorder, self._tokenizer_size, self._team))
        elif self.draft == "model":
            self._draft_recorder.allocate_cache(pages)
            self._recordings.append(
                _Recording(self._draft_model, self._draft_recorder, self._draft_tokenizer_size, self._team)
            )

    def forward(self, batch: Batch) -> None:
        for step in {recording.step for recording in self._recordings}:  # a copy of the model shares its step
            step.tables.extend(batch)
        self._last = self._recordings[batch.draft]
        self._last.step.describe(batch)
        self._last.body.replay(self._team.run)

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._last.sources[:count] = range(first, first + count)
        self._last.count.set(count)
        self._last.head.replay(self._team.run)
        return self._last.logits.tensor()

    def sample(self, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        drawn = self._last.drawing.sample(draws)
        return lambda: drawn

    def progress(self) -> int:
        return self._team.progress()
