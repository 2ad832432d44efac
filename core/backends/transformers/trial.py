"""Tries a way of running a model: two sequences go through it in chunks and side by side, as a server's do."""

import itertools
from typing import Protocol

import torch

from heddle.core.backends.base import Batch, Capacity
from heddle.core.backends.transformers.calls import Forward, attending_by
from heddle.core.backends.transformers.loading import Model
from heddle.core.plan import CacheGroups

LENGTH = 20
RULED_OUT = -1e30
NUDGE = 5e-5  # of the embeddings. A smaller one changes a rounded activation only by chance
MAX_TOLERANCE = 0.25
# Each sequence's bounds. Chunks are short, since a lost convolution's state harms only their first tokens.
CHUNKS = (0, 5, 8, 11, 14, 16, 17, 18, 19, LENGTH), (0, 2, 3, 4, 5, 6, 9, 13, 17, LENGTH)


class Steps(Protocol):
    """A way of running a model."""

    def allocate(self, pages: int) -> None: ...

    def forward(self, batch: Batch, tokens: torch.Tensor) -> torch.Tensor:
        """The logits of the batch's logit rows."""


def plain_tokens(model: Model, tokenizer_size: int) -> list[list[int]]:
    """For each sequence. None stands for an image, padding or the like."""
    fields = vars(model.config) | vars(model.config.get_text_config())
    special = [token for key, token in fields.items() if key.endswith(("_token_id", "_token_index"))]
    shuffled = torch.randperm(tokenizer_size, generator=torch.Generator().manual_seed(0))[: 4 * LENGTH].tolist()
    plain = itertools.cycle(token for token in shuffled if token not in special)
    return [list(itertools.islice(plain, LENGTH)) for _ in CHUNKS]


class Trial:
    def __init__(self, model: Model, tokenizer_size: int, device: torch.device) -> None:
        """The whole passes use plain attention, since a faster one may pass over an option of the model's."""
        self.tokens = plain_tokens(model, tokenizer_size)
        self._device = device
        self._model = model
        whole = self._whole_passes()
        # Some models rule out their tokens for images by the lowest float.
        self._columns = (whole < RULED_OUT).flatten(0, 1).all(0).logical_not().nonzero()[:, 0]
        self._expected = whole[..., self._columns]

    @property
    def is_finite(self) -> bool:
        return bool(self._expected.isfinite().all())

    @staticmethod
    def capacity(groups: CacheGroups) -> Capacity:
        return Capacity(LENGTH, len(CHUNKS), len(CHUNKS) * LENGTH, len(CHUNKS) * groups.pages_kept(LENGTH))

    def tolerance(self, least: float) -> float:
        """Rounded activations and the choice of experts magnify the least change, the more the deeper a model is."""
        generator = torch.Generator(self._device).manual_seed(0)

        def nudge(module: torch.nn.Module, inputs: object, rows: torch.Tensor) -> torch.Tensor:
            return rows + NUDGE * rows * torch.empty_like(rows).normal_(generator=generator)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            nudged = self._whole_passes()[..., self._columns]
        noise = _difference(self._expected.flatten(0, 1), nudged.flatten(0, 1))
        return min(MAX_TOLERANCE, max(least, 3 * noise))

    def difference(self, steps: Steps, groups: CacheGroups) -> float:
        """From the logits of whole passes. The cache has to be allocated again afterwards."""
        steps.allocate(self.capacity(groups).pages)
        pages = itertools.count()
        tables = [table for slot in range(len(CHUNKS)) for table in groups.fixed_tables(slot, LENGTH, pages)]
        expected = []
        actual: list[torch.Tensor] = []
        decoded = []
        for chunks in zip(*map(itertools.pairwise, CHUNKS), strict=True):
            batch = Batch(pages=[] if actual else tables)
            for slot, (start, stop) in enumerate(chunks):
                batch.add(slot, start, self.tokens[slot][start:stop], -1)
                expected.append(self._expected[slot][start:stop])
                decoded += [stop - start == 1] * (stop - start)
            batch.logit_indices += range(len(batch.tokens))
            actual.append(steps.forward(batch, torch.tensor(batch.tokens, device=self._device)))
        logits = torch.cat(actual)[:, self._columns]
        if not logits.isfinite().all():
            return torch.inf
        is_decode = torch.tensor(decoded, device=self._device)
        return max(_difference(torch.cat(expected)[rows], logits[rows]) for rows in (is_decode, ~is_decode))

    def _whole_passes(self) -> torch.Tensor:
        with attending_by(self._model, "eager"):
            sequences = (torch.tensor(tokens, device=self._device) for tokens in self.tokens)
            return torch.stack([Forward(self._model).whole(tokens) for tokens in sequences])


def _difference(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Of two sets of logits, as a share of their spread. Rounding may send a few tokens to other experts."""
    errors = (actual.float() - expected.float()).std(1) / expected.float().std(1)
    return errors.quantile(0.75).item()
