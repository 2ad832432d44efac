"""The parts of sampling that every back end shares: the noise, and the sparse changes to the logits.

A draw applies bias, penalties and the mask; then temperature, top-k, top-p and min-p; then takes the largest logit plus
Gumbel noise. The noise is a hash of the seed, the choice, the position and the token, so no state carries over.
"""

import copy
import hashlib
import struct
from typing import Any

import numpy as np
from msgspec import Struct

from heddle.core.plan import SamplingParams
from heddle.core.sampling.grammar import GrammarMatcher

COLDEST = 1e-5  # a lower temperature is greedy

# logit += bias; then it moves away from likely by the factor `repetition`; then logit -= penalty.
EDIT = np.dtype([("token", "i4"), ("bias", "f4"), ("repetition", "f4"), ("penalty", "f4")], align=True)


class SampleRequest(Struct, frozen=True):
    """What to do with one row of logits."""

    sampling: SamplingParams
    key: tuple[int, int]  # of the noise
    edits: np.ndarray  # EDIT, at most one for each token
    forced: int = -1  # a known token, which is only scored
    mask: np.ndarray | None = None  # int32 words, with a bit for each token that may be drawn

    def allows(self, token: int) -> bool:
        """Whether the sequence could go on after it."""
        if token < 0 or token in self.sampling.stop_tokens:
            return False
        return self.mask is None or (token // 32 < len(self.mask) and bool(self.mask[token // 32] >> token % 32 & 1))


def noise_bits(tokens: Any, key_low: Any, key_high: Any) -> Any:
    """32 even bits for each of `tokens`, a vector of uint32: two rounds of MurmurHash3's finaliser.

    NumPy, Numba and Triton all run this code, and Triton has no loop over a tuple.
    """
    x = tokens + key_low
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    x = x ^ (x >> 16) ^ key_high
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16) ^ key_low


class Sampler:
    """One sequence's sampling state. It follows from the tokens alone, so a preempted sequence rebuilds it."""

    def __init__(self, sampling: SamplingParams, tokens: list[int], prompt_length: int) -> None:
        self._sampling, self._prompt_length, self._length = sampling, prompt_length, prompt_length
        self.constraint = GrammarMatcher(sampling.compiled, sampling.stop_tokens) if sampling.compiled else None
        self._penalised = bool(
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        repeated = set(tokens[:prompt_length]) if sampling.repetition_penalty != 1 else set()
        self._places = {token: place for place, token in enumerate(repeated | sampling.logit_bias.keys())}
        self._counts: dict[int, int] = {}
        self._edits = np.zeros(len(self._places), EDIT)
        self._edits["token"] = list(self._places)
        self._edits["bias"] = [sampling.logit_bias.get(token, 0) for token in self._places]
        self._edits["repetition"] = [sampling.repetition_penalty if token in repeated else 1 for token in self._places]
        if sampling.min_tokens:
            for token in sampling.stop_tokens:
                self._edit(token)["bias"] = -np.inf
        for token in tokens[prompt_length:]:
            self.accept(token)

    def accept(self, token: int) -> None:
        """Presence and frequency count generated tokens only; repetition counts the prompt's too."""
        sampling = self._sampling
        self._length += 1
        if self.constraint:
            self.constraint.accept(token)
        if self._penalised:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            edit = self._edit(token)
            edit["repetition"] = sampling.repetition_penalty
            edit["penalty"] = sampling.presence_penalty + count * sampling.frequency_penalty
        if self._length - self._prompt_length == sampling.min_tokens:
            for stop in sampling.stop_tokens:
                self._edit(stop)["bias"] = sampling.logit_bias.get(stop, 0)

    def after(self, token: int) -> "Sampler":
        """As it would be with that token. This one, and the draws that it gave, stay as they are."""
        other = copy.copy(self)
        other.constraint = self.constraint and self.constraint.copy()
        other._places, other._counts, other._edits = dict(self._places), dict(self._counts), self._edits.copy()
        other.accept(token)
        return other

    def draw(self) -> SampleRequest:
        identity = struct.pack("<3Q", self._sampling.seed, self._sampling.choice, self._length)
        key = struct.unpack("<2I", hashlib.blake2s(identity, digest_size=8).digest())
        mask = self.constraint.mask() if self.constraint else None
        return SampleRequest(self._sampling, key, self._edits[: len(self._places)], mask=mask)

    def score(self, token: int) -> SampleRequest:
        return SampleRequest(self._sampling, (0, 0), self._edits[:0], token)

    def _edit(self, token: int) -> Any:
        if token not in self._places:
            if len(self._places) == len(self._edits):
                self._edits = np.resize(self._edits, 2 * len(self._edits) + 16)
            self._edits[len(self._places)] = (token, 0, 1, 0)
            self._places[token] = len(self._places)
        return self._edits[self._places[token]]
