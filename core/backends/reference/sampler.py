"""Sampling in plain NumPy, with a sort. The kernels must draw the very same tokens."""

import numpy as np
import torch

from heddle.core.plan import Score
from heddle.core.sampling.sampler import COLDEST, SampleRequest, noise_bits


def sample(logits: torch.Tensor, draw: SampleRequest, tokenizer_size: int) -> tuple[int, Score | None]:
    """Draw one of the first `drawable` tokens from a row of logits."""
    if not logits.isfinite().all():
        return -1, None
    token = draw.forced if draw.forced >= 0 else _choose(logits.numpy().copy(), draw, tokenizer_size)
    if draw.sampling.logprobs is None:
        return token, None
    logprobs = logits.log_softmax(0)
    values, tokens = logprobs[:tokenizer_size].topk(min(draw.sampling.logprobs, tokenizer_size))
    return token, Score(logprobs[token].item(), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def _choose(logits: np.ndarray, draw: SampleRequest, tokenizer_size: int) -> int:
    sampling, edits = draw.sampling, draw.edits
    biased = logits[edits["token"]] + edits["bias"]
    repeated = np.where(biased > 0, biased / edits["repetition"], biased * edits["repetition"])
    logits[edits["token"]] = repeated - edits["penalty"]
    logits = logits[:tokenizer_size]
    if draw.mask is not None:
        logits[np.unpackbits(draw.mask.view(np.uint8), count=tokenizer_size, bitorder="little") == 0] = -np.inf
    if logits.max() == -np.inf:
        return -1
    if sampling.temperature < COLDEST:
        return int(logits.argmax())
    scaled = (logits.astype(np.float64) - logits.max()) / sampling.temperature
    best = np.sort(scaled)[::-1][: sampling.top_k or None]
    shares = np.exp(best) / np.exp(best).sum()
    best = best[: np.searchsorted(shares.cumsum(), sampling.top_p) + 1]
    kept = (scaled >= best[-1]) & (np.exp(scaled) >= sampling.min_p)
    even = (noise_bits(np.arange(len(logits), dtype=np.uint32), *draw.key) + 0.5) / 2**32
    return int(np.where(kept, scaled - np.log(-np.log1p(-even)), -np.inf).argmax())
