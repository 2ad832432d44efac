"""Which families the slow interpreter runs by default, and how closely the Triton kernels have to match each."""

import pytest

from support import TRITON_DEVICE, TRITON_KL, mean_kl

INTERPRETED = TRITON_DEVICE == "cpu"
DELTA_NETS = "qwen3_5", "qwen3_5_moe", "qwen3_next"


def limit_of(family):
    """Gated DeltaNet's first tokens magnify the rounding to 16 bits, as much in transformers as here."""
    return (30 if family in DELTA_NETS else 3) * TRITON_KL


def cases(values, default=()):
    return [
        pytest.param(each, marks=pytest.mark.full if INTERPRETED and each not in default else ()) for each in values
    ]


def typical_kl(expected, actual):
    """The 90th percentile over the tokens, since rounding routes a few of them to another expert."""
    return sorted(map(mean_kl, expected, actual))[len(actual) * 9 // 10]
