"""The CPU back end: runs the model once to record its tables, and replays them for each step."""

from collections.abc import Callable

import numpy as np
import torch

from heddle.core.architecture import Architecture
from heddle.core.backend import Batch, Capacity, Drawn
from heddle.core.cpu.buffers import Count
from heddle.core.cpu.drawing import Drawing
from heddle.core.cpu.form import FORM
from heddle.core.cpu.recorder import LOGIT_ROWS, Recorder, page_words
from heddle.core.cpu.table import Table
from heddle.core.cpu.team import Team
from heddle.core.group import Group
from heddle.core.models.choice import model_of
from heddle.core.sampling import Draw
from heddle.core.weights.grouped import formats_text
from heddle.core.weights.source import Weights


class CpuBackend:
    arithmetic = f"{FORM.name} kernels: int16 products with exact sums, bfloat16 cache, float32 elsewhere"
    step_tokens, logit_rows = 512, LOGIT_ROWS
    runs_ahead = False  # planning meanwhile would only take a core from the model

    @staticmethod
    def page_bytes(shape: Architecture) -> int:
        return 4 * page_words(shape)

    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        capacity: Capacity,
        drawable: int,
        threads: int,
        group: Group,
    ) -> None:
        torch.set_num_threads(1)  # its idle threads would spin against the team's
        self._team = Team(threads)
        self.recorder = Recorder(shape, capacity, self._team, group)
        model = model_of(shape, weights, self.recorder, group)
        self.arithmetic += formats_text(self.recorder.stored)

        self._body = self.recorder.table
        self._hidden = model.hidden()

        self._head = self.recorder.table = Table()
        self._count, self._sources = Count(LOGIT_ROWS), np.zeros(LOGIT_ROWS, np.int64)
        self._logits = model.logits(self.recorder.gather(self._hidden, self._sources, self._count))
        if not shape.encoding:
            self._drawing = Drawing(self._logits, drawable, self._team)

    def forward(self, batch: Batch) -> None:
        self.recorder.describe(batch)
        self._body.replay(self._team.run)

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._sources[:count] = range(first, first + count)
        self._count.set(count)
        self._head.replay(self._team.run)
        return self._logits.tensor()

    def sample(self, draws: list[Draw]) -> Callable[[], Drawn]:
        drawn = self._drawing.sample(draws)
        return lambda: drawn

    def progress(self) -> int:
        return self._team.progress()
